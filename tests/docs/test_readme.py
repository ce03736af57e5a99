"""Every command and code block of the README, taken from the page itself.

The sweep is run in tests/commands/test_train.py.
"""

import os
import re
import shlex
import signal
import sys

from learners import Mirror, model
from PIL import Image
from processes import ROOT, eventually

import gensocket
from gensocket import Consumer
from gensocket.status import streams

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"```(\w*)\n(.*?)```", README, re.DOTALL)
LINES = [line for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()]
CODE = [text for kind, text in BLOCKS if kind != "sh"]


def the_one(texts, mark):
    (found,) = [text for text in texts if mark in text]
    return found


DEMO, TEST, INSTALL, SERVE, STATUS = (
    shlex.split(the_one(LINES, mark), comments=True)
    for mark in ("run.py demo", "run.py test", "pip install", "gensocket producer=", ".status")
)
SERVE_MINE, DIFF = the_one(CODE, "gensocket.serve("), the_one(CODE, "gensocket.share(")
READ = the_one([text for text in CODE if text != DIFF], "Consumer(")
THIS_ENVIRONMENT = {"GENSOCKET_PYTHON": sys.executable}


def run(processes, command, *more, **keywords):
    assert command[0] in ("python", "python3")
    return processes.command(*command[1:], *more, **keywords)


def test_the_page_has_no_command_or_code_that_is_not_run():
    assert (len(LINES), len(CODE)) == (7, 4)


def test_the_demo(processes, tmp_path):
    picture = tmp_path / "samples.png"
    demo = run(processes, DEMO, "--images=8", f"--out={picture}", cwd=ROOT, env=THIS_ENVIRONMENT)
    checksums = re.findall(r"batch 1 \((\w+)\)", demo.succeeds(280))
    assert len(checksums) == 2 and checksums[0] == checksums[1]
    with Image.open(picture) as image:
        assert image.size == (1024, 128) and len(image.getcolors(2**24)) > 1000


def test_the_test_command(processes):
    only = "tests/docs/test_readme.py::test_every_link_in_the_manual_leads_somewhere"
    assert (
        "1 passed" in run(processes, TEST, only, "-n0", cwd=ROOT, env=THIS_ENVIRONMENT).succeeds()
    )


def test_install_serve_read_and_status(processes, tmp_path):
    """From an installation outside the checkout, which `pip` builds as a wheel."""
    site = tmp_path / "site"
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile")
    processes.command("-m", *INSTALL, *offline, f"--target={site}", cwd=ROOT).succeeds()
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"gensocket"}
    assert (site / "gensocket/py.typed").exists() and not (site / "gensocket/conf").is_symlink()
    env = {"PYTHONPATH": str(site)}
    server = run(processes, SERVE, "producer.batch_size=2", "slots=2", env=env)
    reader = processes.command("-c", READ + "print(gensocket.__file__)", env=env)
    output = reader.succeeds(280)
    assert "torch.Size([4, 3, 32, 32]) tensor([4, 5, 6, 7])" in output and str(site) in output
    assert f"default (pid {server.pid})" in run(processes, STATUS, env=env).succeeds()
    os.killpg(server.pid, signal.SIGINT)
    server.succeeds()


def test_serving_a_dataloader(processes):
    processes.command("-c", SERVE_MINE)
    eventually(streams)
    with Consumer("mine") as loader:
        assert [len(labels) for _, labels in loader] == [64] * 15 + [40]


def test_the_one_line_change(processes):
    setup = SERVE_MINE.rpartition("gensocket.serve")[0]
    for dropped in "+-":
        lines = [line[1:] for line in DIFF.splitlines() if not line.startswith(dropped)]
        script = setup + "\n".join(lines).replace("...", "seen.append(len(labels))")
        assert processes.call(steps_of, script).receive() == ([64] * 15 + [40]) * 3


def steps_of(script):
    exec(script, {"seen": (seen := [])})
    return seen


def test_closing_the_loop(processes):
    command = shlex.split(the_one(LINES, "publish_every="))
    assert "held-out" in run(processes, command, warm=True).succeeds()
    versions = []
    with gensocket.Server(Mirror(16, max_staleness=0)), Consumer() as loader:
        names = {"loader": loader, "model": model()}
        names["train_step"] = lambda _, batch: versions.append(int(batch["version"][0]))
        exec(re.sub(r"(?m)^.", "", the_one(CODE, ".publish(")), names)
    assert versions == [0, 1, 2, 3]


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
