"""A buffer that `forward` changes, and on which later results depend, is a state."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from edge8.exporters.sources.torch_graph import named_tensors


def changing_buffers(module: nn.Module, run: Callable[[], object]) -> list[str]:
    """`run` calls the module, whose buffers the caller restores afterwards."""

    def results() -> list[Tensor]:
        torch.manual_seed(0)
        return [y.clone() for _, y in named_tensors(run())]

    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    first = results() if before else []
    changed = [
        name
        for name, buffer in module.named_buffers()
        if name in before and not _same(buffer, before[name])
    ]
    # A cache or a counter changes too, but leaves the results as they were.
    later = (results() for _ in range(8 * bool(changed)))
    return changed if any(not all(map(_same, first, again, strict=True)) for again in later) else []


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.nan_to_num(), other.nan_to_num())
