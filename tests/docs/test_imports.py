"""The direction of imports, including those inside functions."""

import ast

from processes import ROOT

import gensocket

# Lowest first. A part imports only from itself and from earlier rows.
ORDER = [
    "_base run",
    "_batch",
    "_memory",
    "producer",
    "_source",
    "_schedule",
    "_wire",
    "_server _client",
    "server consumer kit testing",
    "producers",
    "_cluster",
    "_cli",
    "_share",
    "__init__",
    "status",
    "_train",
    "__main__ doctor train tune",
]
LEVELS = {part: level for level, row in enumerate(ORDER) for part in row.split()}


def parts_imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "gensocket":
                yield part


def test_no_import_points_upward():
    files = [*ROOT.glob("gensocket/*.py"), *ROOT.glob("gensocket/_*/**/*.py")]
    upward = []
    for path in [*files, *ROOT.glob("producers/**/*.py")]:
        own = path.relative_to(ROOT).as_posix().removeprefix("gensocket/").split("/")[0]
        own = own.removesuffix(".py")
        for part in parts_imported(path):
            if part in gensocket.__all__:  # It counts as the module that defines it.
                part = getattr(gensocket, part).__module__.split(".")[1]
            if part != own and LEVELS[part] >= LEVELS[own]:
                upward.append(f"{path.relative_to(ROOT)} imports {part}")
    assert files and not upward


def test_producers_import_nothing_private():
    files = list(ROOT.glob("producers/**/*.py"))
    private = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in files
        for part in parts_imported(path)
        if part.startswith("_") and part != "__init__"
    ]
    assert files and not private
