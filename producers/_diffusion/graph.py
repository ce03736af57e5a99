"""Replaying a function's kernels from CUDA graphs."""

import bisect
from collections.abc import Sequence
from typing import Any

import torch

from gensocket.kit import UsageError
from gensocket.producers._diffusion.solver import Network


def graphed(function: Network, examples: Sequence[torch.Tensor]) -> Network:
    """`function`, at one launch per call, for any number of rows like those of `examples`.

    Rows must not affect each other, because a short batch is filled up to the next size that has
    a graph. All are captured now: capturing later would disturb a trainer that shares the process.
    """
    buffers = [example.clone() for example in examples]
    sizes = _sizes(len(buffers[0]))
    try:
        graphs = _capture(function, [[buffer[:size] for buffer in buffers] for size in sizes])
    except RuntimeError as error:
        # Going on would leak: torch's allocator may still believe that it is capturing.
        reason = str(error).partition("\n")[0]
        raise UsageError(f"Capturing a CUDA graph failed ({reason}). Set graphs=false.") from error

    def replay(*values: torch.Tensor) -> torch.Tensor:
        rows = len(values[0])
        if rows > sizes[-1]:
            pieces = zip(*(value.split(sizes[-1]) for value in values), strict=True)
            return torch.cat([replay(*piece) for piece in pieces])
        for buffer, value in zip(buffers, values, strict=True):
            buffer[:rows] = value
        graph, output = graphs[bisect.bisect_left(sizes, rows)]
        graph.replay()
        return output[:rows].clone()  # The graphs share memory, so any replay overwrites it.

    return replay


def _sizes(full: int) -> list[int]:
    """Eighths of a batch: filling up wastes less than one, and a mix's half fits exactly."""
    return sorted({-(-full * eighths // 8) for eighths in range(1, 9)})


def _capture(function: Network, inputs: list[list[torch.Tensor]]) -> list[tuple[Any, torch.Tensor]]:
    """For each list of inputs, from small to large: its graph, and where that leaves its output."""
    captured = []
    with torch.cuda.device(inputs[0][0].device):
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        side.wait_stream(current)
        try:
            # This block restores the stream even when a failed capture does not.
            with torch.cuda.stream(side):
                for values in reversed(inputs):  # The smaller ones then fit in the same memory.
                    function(*values)  # Libraries choose kernels and take workspace at first.
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                        captured.append((graph, function(*values)))
        finally:
            current.wait_stream(side)
    return captured[::-1]
