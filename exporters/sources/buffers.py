"""A buffer that `forward` changes, and on which its results depend, is a state."""

from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import nn

from edge8.exporters.graph.nodes import captured


def changing_buffers(module: nn.Module, run: Callable[[], object]) -> list[str]:
    """`run` calls the module, whose buffers the caller restores afterwards."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    if before:
        run()
    return [
        name
        for name, buffer in module.named_buffers()
        if name in before
        and buffer.shape == before[name].shape
        and not torch.equal(buffer.nan_to_num(), before[name].nan_to_num())
    ]


def idle_states(graph: ir.Graph, pairs: tuple[tuple[str, str], ...]) -> list[str]:
    """Those that never reach a result, such as a counter of calls."""
    outputs, fed = {y.name: y for y in graph.outputs}, dict(pairs)
    pending, reached = [y for name, y in outputs.items() if name not in fed.values()], set()
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            if node := value.producer():
                pending += filter(None, (*node.inputs, *captured(node)))
            elif value.name in fed:
                pending.append(outputs[fed[value.name]])
    return [name for name in fed if name not in {value.name for value in reached}]
