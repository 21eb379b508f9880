"""Activations and blocks as PyTorch modules. Each name loads, with torch, on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

_EXPORTS = {
    "activation": "Activation",
    "blocks": "GatedFeedForward MaxoutConv2d MaxoutLinear SelfNormalisingMLP",
    "catalogue": "ACTIVATIONS register_activation",
    "channelwise": "GEGLU GLU Maxout PReLU ReGLU Softmax SwiGLU",
    "digits": "digits_network load_digits train_digits",
    "elementwise": "ELU GELU SELU HardSigmoid HardSwish LeakyReLU Mish ReLU ReLU6 Sigmoid SiLU "
    "Softplus Step Swish Tanh",
    "names": "activation_names initialise make_activation widening",
    "swapping": "swap_activations",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if TYPE_CHECKING:
    from edge8.models.activation import *  # noqa: F403
    from edge8.models.blocks import *  # noqa: F403
    from edge8.models.catalogue import *  # noqa: F403
    from edge8.models.channelwise import *  # noqa: F403
    from edge8.models.digits import *  # noqa: F403
    from edge8.models.elementwise import *  # noqa: F403
    from edge8.models.names import *  # noqa: F403
    from edge8.models.swapping import *  # noqa: F403
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
