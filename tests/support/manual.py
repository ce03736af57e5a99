"""Follows a page of the manual as a reader would, block by block.

A block whose first line is `# PATH` is saved there. Python runs, and what a comment after a `print`
says must be printed. A served stream stays up until another takes its name. Of a command that
other tests run, the names and arguments are checked.
"""

import contextlib
import importlib.util
import inspect
import io
import math
import os
import pickle
import re
import shlex
import socket
from pathlib import Path

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from processes import ROOT
from sweep_producers import producers_in_threads

import gensocket
from gensocket._cli import hydra_app
from gensocket._cli.tune import tune_config
from gensocket._train import job
from gensocket._train.checkpoint import keys_of

SMALL = {"resolution": 32, "max_new_tokens": 6, "capacity": 1024, "eval_every": 1}
STEPS = 4
QUICK_FIT = {"tables": [STEPS], "samples": 2, "test_samples": 2, "rounds": 0, "fine_steps": 6}
OTHER_PROGRAMS = {"export", "ray", "vllm"}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


class Reader(contextlib.ExitStack):
    """`swaps` maps the page's models and addresses to stand-ins. `names` are the reader's own."""

    def __init__(self, processes, swaps, names):
        super().__init__()
        self.processes, self.swaps, self.names, self.servers = processes, swaps, names, {}

    def follow(self, language, text):
        if saved := re.match(r"# (\S+\.\w+)\n", text):
            Path(saved[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(saved[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            self.python(text)
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                self.command(shlex.split(line, comments=True))
        else:
            assert language == "text", "a block is a file, python, sh, or text that is only shown"

    def python(self, code):
        if "check_producer(" in code:  # It would count a server's files as the producer's.
            self.close()
        swapped = re.sub(r'"(.*?)"', lambda text: f'"{self.swaps.get(text[1], text[1])}"', code)
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(swapped, self.names)
        comments = re.findall(r"print\(.*  # (.*)", code)
        said = [line for comment in comments for line in comment.split(", then ")]
        assert list(dict.fromkeys(printed.getvalue().splitlines())) == said

    def command(self, words):
        match words:
            case ["python", "-m", "gensocket", *overrides] if "cluster=ray" in overrides:
                if "cluster.address=auto" not in overrides:  # See test_cluster_machines.py.
                    self.serve_on_ray(overrides)
            case ["python", "-m", "gensocket", *overrides]:
                self.serve(self.compose("config", overrides))
            case ["python", "-m", "gensocket.train", *overrides]:
                self.train([word for word in overrides if word != "-m"])
            case ["python", "-m", "gensocket.tune", *overrides]:
                tune_config(self.compose("tune", overrides) | QUICK_FIT | {"overwrite": True})
            case ["python", "-c", code]:
                self.python(code)
            case ["torchrun", "--nproc-per-node", _, "-m", *rest]:
                self.command(["python", "-m", *rest])
            case ["python", "-m", module, *arguments]:
                takes(Path(importlib.util.find_spec(module).origin), arguments[:1])
            case ["python", script, *arguments]:
                takes(ROOT / script, arguments)
            case ["torchrun", "--nproc-per-node", count, script]:
                self.ranks(int(count), Path(script).read_text())
            case ["tensorboard", "--logdir", folder]:
                assert list(Path(folder).rglob("events.out.tfevents.*"))
            case ["pip", "install", extra]:
                assert f"\n{extra.strip('.[]')} = [" in (ROOT / "pyproject.toml").read_text()
            case _:
                assert words[0] in OTHER_PROGRAMS, words

    def compose(self, name, words):
        if words[0] == "--config-dir":
            words = [f"hydra.searchpath=[file://{Path(words[1]).resolve()}]", *words[2:]]
        with hydra.initialize_config_module("gensocket.conf", version_base="1.3"):
            return self.shrunk(hydra_app.resolve(hydra.compose(name, list(words))))

    def shrunk(self, value, key=None):
        if isinstance(value, dict):
            return {key: self.shrunk(one, key) for key, one in value.items()}
        if key == "steps":
            return STEPS
        if key in SMALL and value:
            return min(value, SMALL[key])
        return self.swaps.get(value, value) if isinstance(value, str) else value

    def serve(self, config):
        name = config["name"]
        if name in self.servers:
            self.servers[name].close()
        keys = inspect.signature(gensocket.Server).parameters
        options = {key: value for key, value in config.items() if key in keys}
        producer = pickle.loads(pickle.dumps(hydra_app.build(config["producer"], "producer")))
        self.servers[name] = self.enter_context(gensocket.Server(producer, **options))
        assert gensocket.peek(name, n=1)

    def serve_on_ray(self, words):
        importlib.import_module("ray")
        producer = self.compose("config", words)["producer"]
        small = [f"producer.{key}={producer[key]}" for key in ("model", "steps")]
        small += ["cluster.replicas=2", "name=ray"]
        store = {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**28)}
        command = self.processes.serve(*words, *small, env=store, warm=False)
        assert gensocket.peek("ray", n=1)
        command.process.terminate()
        command.succeeds()

    def train(self, words):
        """Runs a sweep's first and last jobs, for two steps each."""
        given = dict(word.split("=", 1) for word in words if "=" in word)
        folder = Path(given.get("hydra.run.dir", "outputs"))
        folder.mkdir(parents=True, exist_ok=True)
        for typed in {tuple(one_value(word, end) for word in words) for end in (0, -1)}:
            config = self.compose("train", typed)
            config |= {"max_steps": 2, "eval_steps": 1}
            with producers_in_threads():
                result = job.train(config, folder, None, keys_of(typed))
            assert result["train"]["steps"] == 2 and math.isfinite(result["metric"])
            assert result["held_out"]

    def ranks(self, count, script):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        world = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        ranks = [
            self.processes.call(run_rank, script, Path.cwd(), world | {"RANK": n, "LOCAL_RANK": n})
            for n in range(count)
        ]
        for rank in ranks:
            rank.receive()


def run_rank(script, folder, variables):
    os.chdir(folder)
    os.environ.update({key: str(value) for key, value in variables.items()})
    Reader(None, {"nccl": "gloo", "cuda": "cpu"}, {}).python(script)


def one_value(word, position):
    if "=" not in word:
        return word
    override = OverridesParser.create().parse_override(word)
    if not override.is_sweep_override():
        return word
    return f"{override.get_key_element()}={list(override.sweep_string_iterator())[position]}"


def takes(program, arguments):
    source = program.read_text()
    assert all(f'"{word}"' in source for word in arguments if word.startswith("--")), arguments
