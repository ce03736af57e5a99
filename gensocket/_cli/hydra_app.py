"""Running a Hydra app so that a mistake gives a short message with the fix."""

import contextlib
import difflib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, InstantiationException, MissingConfigException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from gensocket._base import startup
from gensocket._base.checks import printable
from gensocket._base.errors import GensocketError, UsageError
from gensocket._base.signals import Terminated
from gensocket._cli.config_folders import InstalledConfigs, config_dirs, installed_dirs
from gensocket._server.produce import explain

_MISTAKES = (GensocketError, HydraException, OmegaConfBaseException, yaml.YAMLError)
_NO_SUCH_KEY = (ConfigAttributeError, ConfigKeyError)
_WANTS_TRACEBACK = os.environ.get("HYDRA_FULL_ERROR") == "1"


def run(app: Callable[[], object], *, interrupted: str | None = None) -> None:
    """Call a `hydra.main` function. `HYDRA_FULL_ERROR=1` keeps the tracebacks.

    Ctrl-C is the app's normal end, unless `interrupted` says what is lost by it.
    """
    for folder in (Path.cwd(), *config_dirs()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    OmegaConf.register_new_resolver("gensocket_producers", _list_producers, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, rather than printing and exiting.
    try:
        startup.finish()
        Plugins.instance().register(InstalledConfigs)
        with short_errors():
            _check_utf8()
            app()
    except (KeyboardInterrupt, Terminated):
        print(interrupted or "Stopped.", file=sys.stderr)
        if interrupted:
            sys.exit(128 + signal.SIGINT)


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """Exit with a mistake's message. Inside a job, that also spares us Hydra's own heading."""
    try:
        yield
    except _MISTAKES as error:
        if _WANTS_TRACEBACK:
            raise
        sys.exit(f"error: {printable(describe_mistake(error))}")


def _check_utf8() -> None:
    """Hydra reads nothing else, and would not name the file."""
    for folder in config_dirs():
        for path in (path for depth in range(3) for path in folder.glob("*/" * depth + "*.yaml")):
            try:
                if path.is_file() and not path.name.startswith("."):
                    path.read_text(encoding="utf-8")
            except UnicodeDecodeError:
                raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def resolve(config: DictConfig) -> dict[str, Any]:
    """The config as plain data."""
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} has no value. Add {error.full_key}=<value>.") from None
    return plain


def build(node: Any, key: str, **arguments: Any) -> Any:
    """Instantiate the config under `key`, and report a failure without Hydra's frames."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise UsageError(f"The {key} config needs a _target_, such as `_target_: my_module.Mine`.")
    try:
        return instantiate(node, _convert_="all", **arguments)
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, GensocketError):
            raise cause from None
        if target := re.search(r"Error locating target '(.*?)'", str(error)):
            raise UsageError(
                f"Cannot import {target[1]}: {cause.__cause__ or cause}. Check the _target_, and "
                "keep its module in the working directory or the --config-dir folder."
            ) from None
        frames = cause.__traceback__
        while frames and "/hydra/" in frames.tb_frame.f_code.co_filename:
            frames = frames.tb_next
        text = explain(cause.with_traceback(frames))
        inner = re.search(r"full_key: (\S+)\s*$", str(error))
        # No frames means that the call itself failed. A class would name its __init__.
        if inner and not frames and re.match(r"(?!.*__init__).*\(\) missing \d", str(cause)):
            text = (
                f"{text.rstrip()}\nTo pass {inner[1]} as a function, rather than call it now, "
                "add `_partial_: true` beside its _target_."
            )
        raise UsageError(f"Cannot build the {key} from its config: {text}") from None


def describe_mistake(error: BaseException) -> str:
    text = str(error).split("\nConfig search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, typed = error.missing_cfg_file.rpartition("/")
        for folder in config_dirs():
            if (misnamed := folder / group / f"{typed}.yml").exists():
                return f"Hydra reads only .yaml files. Rename {misnamed} to {typed}.yaml."
        return (
            f"There is no {group} named {typed!r}.{_suggest(typed, list(error.options))} "
            f"The choices are {', '.join(error.options)}. For one of your own, add --config-dir."
        )
    cause = error.__cause__
    if isinstance(cause, _NO_SUCH_KEY) and isinstance(cause.parent_node, DictConfig):
        keys = [str(key) for key in cause.parent_node if key not in ("hydra", "_target_")]
        if choice := {"producer": "dataset", "cluster": "ray"}.get(str(cause.key)):
            return f"Choose a {cause.key!s} before setting its keys: add {cause.key!s}={choice}."
        if not keys and cause.key in ("_target_", "_partial_"):
            parent = str(cause.full_key).rpartition(".")[0]
            return (
                f"There is no key {cause.full_key!r}. Give {parent} as one value: "
                f"'{parent}={{_target_:my_module.my_function,_partial_:true}}'. "
                "Leave out _partial_ to pass what the call returns, such as a class's instance."
            )
        groups: Any = OmegaConf.to_container(cause.parent_node)
        for group in keys:
            if isinstance(groups[group], dict) and cause.key in groups[group]:
                meant = f"{str(cause.full_key).removesuffix(str(cause.key))}{group}.{cause.key!s}"
                return f"There is no key {cause.full_key!r}. Did you mean {meant!r}?"
        listed = f"The keys there are {', '.join(keys)}. " if keys else ""
        return (
            f"There is no key {cause.full_key!r}.{_suggest(str(cause.key), keys)} "
            f"{listed}To add a new one, write +{cause.full_key}=..."
        )
    if override := getattr(error, "override", None):
        return (
            f"Cannot read the argument {override!r}. Write key=value, and quote a value that has "
            "spaces, accents or punctuation twice: 'key=\"a value, (say)\"'."
        )
    if isinstance(error, yaml.YAMLError):
        return f"{text}\nYAML wants `key: value`, indented with spaces and never with tabs."
    return f"{text}\n{cause}" if isinstance(cause, OmegaConfBaseException) else text


def _suggest(typed: str, choices: list[str]) -> str:
    near = difflib.get_close_matches(typed, choices, n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def _list_producers() -> str:
    found = dict(reversed(list(_producers())))  # Of two with one name, Hydra takes the first.
    return "\n".join(f"  {name:<18}{summary}".rstrip() for name, summary in sorted(found.items()))


def _producers() -> Iterator[tuple[str, str]]:
    """Each producer's name, and the comment that opens its file."""
    for folder in (resources.files("gensocket.conf"), *config_dirs(), *installed_dirs()):
        group = folder / "producer"
        for file in group.iterdir() if group.is_dir() else ():
            if file.name.endswith(".yaml") and not file.name.startswith((".", "_")):
                first = file.read_bytes().decode("utf-8-sig", "replace").partition("\n")[0].strip()
                yield file.name[:-5], printable(first[1:].strip()) if first[:1] == "#" else ""
