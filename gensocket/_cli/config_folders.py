"""The folders that configs come from, beside our own."""

import argparse
import functools
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from gensocket._base.checks import one_line


def config_dirs() -> list[Path]:
    """The folder given as --config-dir, if any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flags in (("--config-dir", "-cd"), ("--cfg", "-c")):
        parser.add_argument(*flags)
    folder = parser.parse_known_args()[0].config_dir
    return [Path(folder).absolute()] if folder else []


@functools.cache
def installed_dirs() -> list[Path]:
    """Those that packages name in the entry-point group `gensocket.configs`, in order of name."""
    folders: list[Path] = []
    for entry in sorted(importlib.metadata.entry_points(group="gensocket.configs"), key=str):
        try:
            spec = importlib.util.find_spec(entry.value)
            if not (spec and spec.submodule_search_locations):
                raise ImportError("it must name a folder, as in their_package.conf")
            folders += map(Path, spec.submodule_search_locations)
        except Exception as error:  # One broken package must not stop every command.
            print(one_line(f"Left out the configs in {entry.value}: {error}"), file=sys.stderr)
    return folders


class InstalledConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # Hydra would put --config-dir last, where a package could hide the user's own file.
        for folder in (*config_dirs(), *installed_dirs()) if installed_dirs() else ():
            search_path.append("gensocket.configs", f"file://{folder}")
