"""`edge8.prepare`: a quantised model as a torch module, for a training loop of the user's own."""

import copy
from typing import Any

import torch
from torch import nn

from edge8.calibration.training.prepared import Prepared
from edge8.exporters.errors import Edge8Error
from edge8.quantization import quantize

# How the model and its data are read, which `quantize` need not be told again.
KEPT = ("weights", "options", "task", "classes")


def prepare(model: Any, data: Any, target: str, **settings: Any) -> Prepared:
    """Quantise the model for one target, and give a module that computes what its file will.

    `settings` are those of `quantize`. Train the module, and then give it to `quantize`.
    """
    if not isinstance(target, str):
        raise Edge8Error(f"prepare takes the name of one target, not {target!r}.")
    drafts = quantize(model, data, target, **settings).drafts
    if not drafts:
        raise Edge8Error("a language model's folder cannot be prepared. Give the module.")
    [draft] = drafts.values()
    source = copy.deepcopy(model) if isinstance(model, nn.Module) else model
    kept = {name: value for name, value in settings.items() if name in KEPT}
    with torch.inference_mode(False):
        return Prepared(draft, source, kept)
