"""Under `gensocket.run`, Python imports this as it starts. It imports nothing of weight itself."""

import collections
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

_made: collections.Counter[Any] = collections.Counter()


class _Finder:
    """Wraps `DataLoader.__init__` once torch has defined it."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "torch.utils.data.dataloader":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        spec.loader.exec_module = functools.partial(_define, spec.loader.exec_module)
        return spec


def _define(execute: Any, module: Any) -> None:
    execute(module)
    build = module.DataLoader.__init__

    @functools.wraps(build)
    def build_and_share(loader: Any, *arguments: Any, **options: Any) -> None:
        build(loader, *arguments, **options)
        if importlib.util.find_spec(
            "gensocket"
        ):  # The script may start another environment's Python.
            _share(loader)

    module.DataLoader.__init__ = build_and_share


def _share(loader: Any) -> None:
    from gensocket._base.seeds import derive_seed
    from gensocket._share import loaders

    if not isinstance(loader.timeout, loaders.Mark):  # A framework's copy has its original's.
        seed = int(text) if (text := os.environ.get("GENSOCKET_RUN_SEED")) else None
        # A second loader of the same data must not repeat the first one's draws.
        kind = type(loader.dataset).__qualname__, loaders.size_of(loader)
        if seed is not None and _made[kind]:
            seed = derive_seed(seed, _made[kind])
        _made[kind] += 1
        loaders.mark(loader, None, seed)


sys.meta_path.insert(0, _Finder())
# The environment's own module of this name still runs.
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_ours = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _ours)
