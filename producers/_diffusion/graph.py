"""Replaying a network's kernels from a CUDA graph."""

import logging
from collections.abc import Callable, Sequence

import torch

log = logging.getLogger(__name__)

Network = Callable[..., torch.Tensor]


def graphed(network: Network, examples: Sequence[torch.Tensor]) -> Network:
    """`network`, at one launch per call for inputs shaped like `examples`, which are on a GPU.

    Other shapes, such as an epoch's short last batch, run the ordinary way: capturing later
    would disturb a trainer that shares the process.
    """
    inputs = [example.clone() for example in examples]
    device = inputs[0].device
    with torch.cuda.device(device):
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            for _ in range(3):  # Libraries choose kernels and take workspace in the first calls.
                network(*inputs)
        current.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer block restores the stream even when a failed capture does not.
            with (
                torch.cuda.stream(side),
                torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
            ):
                output = network(*inputs)
        except RuntimeError as error:
            log.warning("Running without a CUDA graph, as capturing one failed: %s", error)
            return network

    def replay(*values: torch.Tensor) -> torch.Tensor:
        if [value.shape for value in values] != [buffer.shape for buffer in inputs]:
            return network(*values)
        with torch.cuda.device(device):
            for buffer, value in zip(inputs, values, strict=True):
                buffer.copy_(value)
            graph.replay()
            return output.clone()  # Solvers keep past outputs, and the next replay overwrites it.

    return replay
