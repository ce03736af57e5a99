"""3x3 convolutions with a quarter of the multiplications, for a CPU in float32.

A UNet's convolutions run at the CPU's arithmetic peak, so only less arithmetic makes them faster.
Winograd's method makes a 4x4 tile of the output from 36 products per pair of channels, in place
of 144. GPU libraries do this by themselves, and torch's CPU backend does not.
"""

import torch
from torch import nn

_TILE = 4
_WINDOW = _TILE + 2
# Interpolation points. These round about as little as a direct convolution does.
_POINTS = (0.0, 0.6875, -0.6875, 1.5, -1.5)
# With fewer channels or tiles, the transforms and the larger kernel cost more than they save.
_MIN_CHANNELS = 128
_MIN_TILES = 16
# A kernel takes four times the memory of its weights, too much for a large model's widest layers.
_MAX_CHANNEL_PAIRS = 512 * 512
# Tiles in hand at a time, so that the intermediate results stay in the cache.
_CHUNK_TILES = 128


def _evaluation(terms: int) -> torch.Tensor:
    """The matrix that takes a polynomial's coefficients to its values, the last at infinity."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])


def _both_axes(matrix: torch.Tensor) -> torch.Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous())


class WinogradConv(nn.Conv2d):
    """Stands for a frozen 3x3 convolution with stride 1 and zero padding 1."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias = conv.weight, conv.bias
        self._spread = _both_axes(torch.linalg.inv(_evaluation(_WINDOW)).T).float()
        self._gather = _both_axes(_evaluation(_TILE).T).float()
        self._kernel: torch.Tensor | None = None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        count, _, height, width = images.shape
        tiles = (height // _TILE) * (width // _TILE)
        is_plain = images.dtype == torch.float32 and not images.requires_grad
        if height % _TILE or width % _TILE or count * tiles < _MIN_TILES or not is_plain:
            return super().forward(images)
        output = images.new_empty(count, height, width, self.out_channels)
        step = max(1, _CHUNK_TILES // tiles)
        band = _TILE * max(1, _CHUNK_TILES // (width // _TILE))  # All of a small image.
        for source, target in zip(images.split(step), output.split(step), strict=True):
            padded = nn.functional.pad(source.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
            for top in range(0, height, band):
                self._convolve(padded[:, top : top + band + 2], target[:, top : top + band])
        return output.permute(0, 3, 1, 2)

    def _convolve(self, padded: torch.Tensor, target: torch.Tensor) -> None:
        """Both are shaped (count, height, width, channels)."""
        if self._kernel is None:  # Made on first use, as layers on tiny images never need it.
            weights = self.weight.detach().permute(2, 3, 1, 0).flatten(0, 1).double()
            self._kernel = torch.tensordot(_both_axes(_evaluation(3)), weights, dims=1).float()
        count, height, width, _ = target.shape
        rows, columns, area = height // _TILE, width // _TILE, _WINDOW**2
        windows = padded.unfold(1, _WINDOW, _TILE).unfold(2, _WINDOW, _TILE)
        # Transformed tile by tile, each fits the nearest cache.
        windows = windows.permute(0, 1, 2, 4, 5, 3).reshape(-1, area, self.in_channels)
        values = torch.bmm(self._spread.expand(len(windows), -1, -1), windows)
        products = torch.bmm(values.transpose(0, 1), self._kernel).transpose(0, 1)
        tiles = torch.bmm(self._gather.expand(len(windows), -1, -1), products)
        torch.add(
            tiles.view(count, rows, columns, _TILE, _TILE, -1).transpose(2, 3),
            0 if self.bias is None else self.bias,
            out=target.view(count, rows, _TILE, columns, _TILE, -1),
        )


def use_winograd(model: nn.Module) -> None:
    """Replace the convolutions of a float32 CPU model that gain from it. For inference only."""
    for parent in list(model.modules()):
        for name, conv in list(parent.named_children()):
            if (
                type(conv) is nn.Conv2d
                and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
                and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
                and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
                and conv.in_channels * conv.out_channels <= _MAX_CHANNEL_PAIRS
            ):
                setattr(parent, name, WinogradConv(conv))
