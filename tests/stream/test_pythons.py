"""What differs between the Pythons that people have, imitated on this one."""

import argparse
import fcntl
import importlib
import multiprocessing
import os
import sys

import pytest
import torch
from hydra._internal.utils import get_args_parser
from processes import ROOT
from sources import Numbers, read_passes
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, Server
from gensocket._base import startup
from gensocket._source.libraries import library_name
from gensocket.producers.dataset import DatasetProducer


def test_a_stream_needs_none_of_the_names_that_condas_python_lacks(monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if any(word in name for word in ("memfd_", "MFD_", "pidfd_", "_SEAL")):
                monkeypatch.delattr(module, name)
    with Server(Numbers(16)):
        assert sorted(read_passes(reconnect=5)[0]) == list(range(16))
        assert len(gensocket.peek()["index"]) > 0
    with Server(DatasetProducer(dataset=torch.arange(8), num_workers=1)), Consumer() as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(8))


def parse_where_help_is_checked():
    def check(parser, action):
        if "%" in (action.help or ""):
            raise ValueError("badly formed help string")

    def add_and_check(parser, *names, **options):
        parser._check_help(add(parser, *names, **options))

    if sys.version_info < (3, 14):
        add = argparse.ArgumentParser.add_argument
        argparse.ArgumentParser._check_help = check
        argparse.ArgumentParser.add_argument = add_and_check
        importlib.reload(startup)
    with pytest.raises(ValueError, match="badly formed"):
        argparse.ArgumentParser().add_argument("--all", help="100%")
    return get_args_parser().parse_args(["a=1"]).overrides


def test_hydra_parses_where_argparse_checks_help_texts(processes):
    assert processes.call(parse_where_help_is_checked).receive() == ["a=1"]


def serve_where_forkserver_is_the_default(looks_chosen):
    multiprocessing.get_all_start_methods = lambda: ["forkserver", "fork", "spawn"]
    multiprocessing.set_start_method("forkserver" if looks_chosen else None, force=True)
    source = DataLoader(range(2), num_workers=1, collate_fn=lambda _: [os.getppid()])
    parents = []
    for served in (source, (batch for _ in range(1) for batch in source)):
        with Server(served), Consumer() as loader:
            parents += loader
    return parents == [[os.getpid()]] * 4


@pytest.mark.parametrize("looks_chosen", [False, True])
def test_workers_fork_where_forkserver_is_the_default(processes, looks_chosen):
    assert processes.call(serve_where_forkserver_is_the_default, looks_chosen).receive()


def test_a_function_compiled_by_cython_310_is_named():
    """In that release, the `__module__` of a function's type is a descriptor."""
    slots = type(
        "_cython_3_1_0.cython_function_or_method", (), {"__slots__": ("module", "__dict__")}
    )
    function = type("function", (slots,), {"__module__": slots.module})()
    function.__module__, function.__qualname__ = "numpy.random", "rand"
    assert library_name(function).startswith("numpy.random.rand (numpy ")


def test_the_extras_ask_python_310_only_for_releases_that_it_has():
    tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
    Requirement = pytest.importorskip("packaging.requirements").Requirement
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    last = {"peft": "0.21.3", "ray": "2.60.1"}
    allowed = {
        one.name: last[one.name] in one.specifier
        for one in map(Requirement, extras["text"] + extras["ray"])
        if one.name in last and (not one.marker or one.marker.evaluate({"python_version": "3.10"}))
    }
    assert allowed == {"peft": True, "ray": True}
