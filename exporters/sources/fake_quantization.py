"""Freezes torch's fake quantisers, whose observers would otherwise go on learning."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from edge8.exporters.errors import Edge8Error

# The ranges of codes that torch exports.
RANGES = ((0, 127), (0, 255), (-128, 127))


class _Frozen(nn.Module):
    scale: Tensor
    zero: Tensor

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.codes, self.axis = (quantizer.quant_min, quantizer.quant_max), quantizer.ch_axis
        self.register_buffer("scale", quantizer.scale.detach().float().clone())
        self.register_buffer("zero", quantizer.zero_point.detach().round().int())

    def forward(self, x: Tensor) -> Tensor:
        codes = self.codes
        if codes not in RANGES:
            shape = (-1,) + (1,) * (x.ndim - self.axis % x.ndim - 1)
            x = x.clamp(*(((end - self.zero) * self.scale).reshape(shape) for end in codes))
            codes = RANGES[1 + (codes[0] < 0)]
        if len(self.scale) > 1:
            return torch.fake_quantize_per_channel_affine(
                x, self.scale, self.zero, self.axis, *codes
            )
        return torch.fake_quantize_per_tensor_affine(x, self.scale[0], self.zero[0], *codes)


def with_frozen_quantizers(module: nn.Module) -> nn.Module:
    """A copy, if it has any."""
    if not any(map(_is_quantizer, module.modules())):
        return module
    module = copy.deepcopy(module)
    for path, part in [*module.named_modules(remove_duplicate=False)]:
        if _is_quantizer(part):
            module.set_submodule(path, _frozen(path, part))
    return module


def _is_quantizer(part: nn.Module) -> bool:
    return all(hasattr(part, name) for name in ("fake_quant_enabled", "scale", "zero_point"))


def _frozen(path: str, quantizer: Any) -> nn.Module:
    if not quantizer.fake_quant_enabled[0]:
        return nn.Identity()
    if quantizer.quant_max - quantizer.quant_min > 255:
        raise Edge8Error(f"{path} rounds to more than 8 bits. Train with 8, or switch it off.")
    return _Frozen(quantizer)
