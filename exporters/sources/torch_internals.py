"""Every use of torch's private interfaces. `pyproject.toml` caps torch at the tested versions."""

from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._export.serde import schema, serialize
from torch.onnx._internal.exporter import _core, _registration
from torch.utils import _pytree

from edge8.exporters.sources.opset import OPSET

scalar_type = serialize.deserialize_scalar_type
unflatten = _pytree.tree_unflatten


def export_unoptimized(model: Any, arguments: tuple[Tensor, ...], dynamic_shapes: Any) -> ir.Model:
    """torch.onnx.export without its optimiser, which changes results, and with one registry."""
    settings: dict[str, Any] = {
        "registry": _registry(),
        "opset_version": OPSET,
        "optimize": False,
        "verbose": False,
    }
    return _core.export(model, arguments, dynamic_shapes=dynamic_shapes, **settings).model


@cache
def _registry() -> _registration.ONNXRegistry:
    return _registration.ONNXRegistry.from_torchlib(OPSET)


def deserialize(graph: dict[str, Any], *tensors: Any) -> torch.export.ExportedProgram:
    """A program from its JSON, its weights and its constants."""
    record = serialize._dict_to_dataclass(schema.ExportedProgram, graph)
    return serialize.ExportedProgramDeserializer().deserialize(record, *tensors)


def is_dispatched(op: str) -> bool:
    return bool(torch._C._dispatch_has_kernel(op))


def argument_names(target: object) -> list[str] | None:
    """Those of an op's schema; None for any other callable."""
    is_op = isinstance(target, torch._ops.OpOverload)
    return [argument.name for argument in target._schema.arguments] if is_op else None  # type: ignore[attr-defined]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's table of them, which can be edited."""
    return module._buffers
