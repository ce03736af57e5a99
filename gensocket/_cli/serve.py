"""From a resolved config to a running stream."""

import dataclasses
import functools
import sys
from typing import Any

from gensocket._base.errors import UsageError
from gensocket._cli import hydra_app
from gensocket._cli.terminal import Terminal
from gensocket._cluster.serve import serve_on_ray
from gensocket._server.engine import Engine
from gensocket._server.stream import Options

_KEYS = {field.name for field in dataclasses.fields(Options)} - {
    "config",
    "idle_exit",
    "saved_name",
}
_SWITCH_INTERVAL = 0.001


def serve_config(config: dict[str, Any], idle_exit: float | None = None) -> None:
    """Serve `config["producer"]` in this process, with the options among the other keys."""
    chosen = {key: value for key, value in config.items() if key in _KEYS}
    for key, value in (config.get("producer") or {}).items():
        if key not in _KEYS and config.get(key, value) != value:
            raise UsageError(f"Nothing reads the top-level key {key!r}. Write producer.{key}=...")
    if isinstance(chosen.get("name"), (int, float)):  # Hydra reads name=2 as a number.
        chosen["name"] = str(chosen["name"])
    options = Options(**chosen, config=config, idle_exit=idle_exit)
    options.rules()  # A bad option should not wait for a dataset to load.
    build = functools.partial(hydra_app.build, config.get("producer"), "producer")
    # A producer written in Python would keep the control thread waiting 5 ms for each message.
    sys.setswitchinterval(_SWITCH_INTERVAL)
    with Terminal(sys.stdout) as terminal:
        if config.get("cluster") is not None:
            serve_on_ray(config["cluster"], options, build, terminal.follow)
            return
        engine = Engine(build(), options, background=False)
        terminal.follow(engine.control.status)
        engine.run()
