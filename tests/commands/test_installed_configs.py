"""Configs that other packages install."""

import contextlib
import io
import os
import re
import runpy
import sys

import pytest
from processes import ROOT

PAGE = (ROOT / "docs" / "own-producer.md").read_text()
GROUP, ENTRY = re.search(r'entry-points\."(.*)"\]\n(.*)', PAGE).groups()


@pytest.fixture
def site(tmp_path):
    """The files that pip writes for the manual's package, and for two broken ones."""
    folder = tmp_path / "my site"
    files = {
        "waves-1.dist-info/METADATA": "Name: waves\nVersion: 1\n",
        "waves-1.dist-info/entry_points.txt": f"[{GROUP}]\n" + ENTRY.replace('"', ""),
        "waves_package/__init__.py": "",
        "waves_package/conf/producer/waves.yaml": "# Sines\nword: theirs\n",
        "waves_package/conf/producer/shapes.yaml": "# Hidden\nword: theirs\n",
        "broken-1.dist-info/METADATA": "Name: broken\nVersion: 1\n",
        "broken-1.dist-info/entry_points.txt": f"[{GROUP}]\na = gone.conf\nb = json:loads\n",
        "../mine/producer/waves.yaml": "word: mine\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def printed(site, module, *arguments):
    sys.path.append(str(site))
    os.chdir(site.parent)
    sys.argv = [module, *arguments]
    with (
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(module, run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize(
    ("module", "arguments", "words"),
    [
        ("gensocket", ["producer=waves"], "word: theirs"),
        ("gensocket.train", ["producer=waves"], "word: theirs"),
        ("gensocket", ["--config-dir=mine", "producer=waves"], "word: mine"),
        ("gensocket", ["producer=shapes"], "shapes.Shapes"),
    ],
)
def test_a_packages_producer_is_found_and_hides_no_other(processes, site, module, arguments, words):
    assert words in processes.call(printed, site, module, *arguments, "--cfg=job").receive()


def test_help_lists_it_and_names_a_broken_package(processes, site):
    text = processes.call(printed, site, "gensocket", "--help").receive()
    assert "  waves             Sines\n" in text and "Hidden" not in text
    assert "configs in gone.conf: No module" in text and "json:loads: it must name a folder" in text
