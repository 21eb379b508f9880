"""Swaps a module's activations for cheaper ones, for those who will then train it in full."""

import copy
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from edge8.models.catalogue import ACTIVATIONS
from edge8.models.elementwise import Elementwise
from edge8.models.names import make_activation
from edge8.models.stand_ins import StandIn, fit_stand_in

__all__ = ["swap_activations"]

CURVES = (
    Elementwise, nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Mish, nn.ELU, nn.SELU, nn.CELU,
    nn.Softplus, nn.Hardswish, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Hardsigmoid,
)  # fmt: skip


class Rescaled(nn.Module):
    """`gain · activation(slope · x + bias)`. Quantising folds the numbers into the layers."""

    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self.stand_in, self.activation = stand_in, make_activation(stand_in.name)

    def forward(self, x: Tensor) -> Tensor:
        _, slope, bias, gain, _ = self.stand_in
        y: Tensor = self.activation(slope * x + bias)
        return gain * y

    def extra_repr(self) -> str:
        return "slope={1:.3g}, bias={2:.3g}, gain={3:.3g}".format(*self.stand_in)


def swap_activations(
    module: nn.Module, new: str, old: str | None = None, keep: Collection[str] = ()
) -> nn.Module:
    """A copy in which the nearest rescaled `new` stands in for each activation module.

    With `old`, only activations of that name go; without, all but the bounded ones, which are
    gates. Those at the paths in `keep` stay.
    """
    for name in (new, old or new):
        if name not in ACTIVATIONS:
            raise ValueError(
                f"no activation is called {name!r}: choose from {', '.join(ACTIVATIONS)}"
            )
    if unknown := {*keep} - dict(module.named_modules(remove_duplicate=False)).keys():
        raise ValueError(f"the module has no part called {min(unknown)!r}")
    module, x = copy.deepcopy(module), torch.linspace(-30, 30, 241, dtype=torch.float64)
    count = 0
    for path, part in [*module.named_modules(remove_duplicate=False)]:
        if not path or path in keep or not isinstance(part, CURVES):
            continue
        curve = _curve(part)
        y = curve(x)
        wanted = torch.allclose(y, ACTIVATIONS[old](x)) if old else y.abs().max() > 10
        if wanted and not torch.allclose(y, ACTIVATIONS[new](x)):
            stand_in = fit_stand_in(curve, new, ACTIVATIONS[new], shifted=False)
            module.set_submodule(path, Rescaled(stand_in).train(part.training))
            count += 1
    if not count:
        raise ValueError(
            "the module has no such activation as a part; a function cannot be swapped"
        )
    return module


def _curve(part: nn.Module) -> Callable[[Tensor], Tensor]:
    own = copy.deepcopy(part).cpu().double()
    return torch.no_grad()(lambda x: own(x.clone()))  # it may work in place
