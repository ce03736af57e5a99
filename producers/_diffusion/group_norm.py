"""Keeping a UNet in channels_last on a GPU, the layout that its convolutions need.

Torch's CUDA GroupNorm takes only the other one. So on an H100 the default model spends an eighth
of its time on convolutions, and most of the rest on copies. These stand-ins launch more kernels,
which costs little in a CUDA graph. This imports diffusers, so import it only when it is needed.
"""

from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import nn

from gensocket.producers._diffusion.parts import use_channels_last


def keep_channels_last(model: nn.Module) -> None:
    use_channels_last(model)
    for module in model.modules():
        if type(module) is nn.GroupNorm and module.affine:
            module.__class__ = _GroupNorm
        elif type(module) is ResnetBlock2D and _is_plain(module):
            module.__class__ = _Block
        elif type(module) is Upsample2D and module.use_conv and module.name == "conv":
            module.__class__ = _Upsample


class _GroupNorm(nn.GroupNorm):
    def forward(self, input: torch.Tensor, shift: torch.Tensor | None = None) -> torch.Tensor:
        """Normalise `input + shift`, in any layout. `shift` is by sample and channel."""
        places, groups = tuple(range(2, input.ndim)), (len(input), self.num_groups, -1)
        means = input.mean(places, dtype=torch.float32)
        squares = torch.linalg.vector_norm(input, dim=places, dtype=torch.float32).square()
        within = torch.addcmul(squares / input.shape[2:].numel(), means, means, value=-1)
        shifted = (means if shift is None else means + shift).view(groups)
        between, centre = torch.var_mean(shifted, 2, correction=0, keepdim=True)
        variance = (between + within.view(groups).mean(2, keepdim=True)).clamp(min=0)
        scale = self.weight.view(groups[1:]) * (variance + self.eps).rsqrt()
        origin = centre if shift is None else centre - shift.view(groups)
        offset = torch.addcmul(self.bias.view(groups[1:]), origin, scale, value=-1)
        shape = (*input.shape[:2], *[1] * len(places))
        scale, offset = (part.to(input.dtype).view(shape) for part in (scale, offset))
        return torch.addcmul(offset, input, scale)


def _is_plain(block: Any) -> bool:
    return (
        block.time_embedding_norm == "default"
        and block.time_emb_proj is not None
        and not (block.up or block.down or block.skip_time_act)
        and block.output_scale_factor == 1
    )


class _Block(ResnetBlock2D):
    def forward(self, values: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        """The block's own sums. Biases and the time are added where that takes no further pass."""
        hidden = self.nonlinearity(self.norm1(values))
        hidden = nn.functional.conv2d(hidden, self.conv1.weight, padding=1)
        shift = self.time_emb_proj(self.nonlinearity(time)) + self.conv1.bias
        hidden = self.nonlinearity(self.norm2(hidden, shift))
        if (shortcut := self.conv_shortcut) is None:
            return self.conv2(hidden) + values
        weight, bias = shortcut.weight.flatten(1), shortcut.bias + self.conv2.bias
        values = nn.functional.linear(values.movedim(1, -1), weight, bias).movedim(-1, 1)
        return nn.functional.conv2d(hidden, self.conv2.weight, padding=1) + values


class _Upsample(Upsample2D):
    def forward(self, values: torch.Tensor, output_size: None = None) -> torch.Tensor:
        """Diffusers' own leaves channels_last for any batch of 64 or more."""
        pixels = values.movedim(1, -1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        return self.conv(pixels.flatten(3, 4).flatten(1, 2).movedim(-1, 1))
