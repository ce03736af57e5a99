"""Telling Accelerate where a pass ends, as the loaders that it prepares do.

Otherwise an epoch's last batches would accumulate into the next, and a run would lose steps.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class _Pass:
    end_of_dataloader: bool = False
    remainder: int = -1


def announced(batches: Any, passes: Callable[[], int]) -> Iterator[Any]:
    """`passes` counts the finished ones, and goes up as a last batch is handed over."""
    kind = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    # Read inside another loader's loop, this is a second source, and that one ends the epoch.
    if kind is None or not kind._shared_state or kind().in_dataloader:
        yield from batches
        return
    state, this, before = kind(), _Pass(), passes()
    state._add_dataloader(this)
    try:
        with closing(batches):
            for batch in batches:
                this.end_of_dataloader = passes() > before
                yield batch
    finally:
        if kind._shared_state and this in state.dataloader_references:  # It may have been reset.
            state._remove_dataloader(this)
