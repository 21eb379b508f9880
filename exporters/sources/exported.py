"""A torch `ExportedProgram` as a source."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from edge8.exporters.boundary import Array, Feed, in_batches
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.limits import ALREADY_QUANTIZED
from edge8.exporters.sources.source import Captured, Source, digest_files
from edge8.exporters.sources.standard import captured, specs, standardize
from edge8.exporters.sources.torch_graph import (
    REMEDY,
    UNEXPORTABLE,
    export_graph,
    name_boundary,
    named_tensors,
    to_array,
)
from edge8.exporters.sources.torch_internals import argument_names, unflatten


def open_program(program: torch.export.ExportedProgram, path: Path | None = None) -> Source:
    name, stem = (path, path.stem) if path else ("the exported program", "model")
    with blamed_on(name, UNEXPORTABLE, REMEDY):
        _check_ops(program)
        model = export_graph(program)
        name_boundary(model, [str(v.name) for v in model.graph.inputs], _output_names(program))
        retyped = standardize(model)
        inputs = specs(model.graph.inputs)

    def run(feed: Feed) -> list[Array]:
        with blamed_on(
            name, "it fails on this data", "Give data of the shape it was exported for."
        ):
            results = in_batches(lambda part: dict(enumerate(_run(program, part))), feed, inputs)
        return [*results.values()]

    def capture(_: Sequence[Feed]) -> Captured:
        return captured(model, stem, None if retyped else run)

    def digest() -> str:
        if path:
            return digest_files([path])
        state = hashlib.sha256(program.graph_module.code.encode())
        for tensor in program.state_dict.values():
            state.update(to_array(tensor).tobytes())
        return state.hexdigest()

    return Source(
        stem, (path,) if path else (), inputs, capture, digest, gives=specs(model.graph.outputs)
    )


def _check_ops(program: torch.export.ExportedProgram) -> None:
    for node in program.graph.nodes:
        if (names := argument_names(node.target)) is None:
            continue
        if re.search(r"(?<!fake_)quantize", str(node.target)):
            raise Edge8Error(ALREADY_QUANTIZED.format(f"it calls {node.target}"))
        given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
        random = given.get("train") and (given.get("p") or given.get("dropout"))
        if random or (given.get("training") and given.get("running_mean") is not None):
            raise Edge8Error(
                f"it was exported in training mode ({node.target}). Call model.eval() before "
                "torch.export.export."
            )
    signature = program.graph_signature
    in_place = (node for node in program.graph.nodes if re.search(r"[a-z]_\.", str(node.target)))
    if signature.buffers_to_mutate or any(
        str(next(iter(node.args), "")) in signature.inputs_to_buffers for node in in_place
    ):
        raise Edge8Error(
            "it changes a buffer as it runs. Give the module, whose buffer becomes a state."
        )


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    leaves = [
        None if isinstance(spec.arg, ConstantArgument) else torch.empty(0)
        for spec in program.graph_signature.output_specs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    result = unflatten(leaves, program.call_spec.out_spec)
    return [name for name, _ in named_tensors(result)]


def _run(program: torch.export.ExportedProgram, feed: Feed) -> list[Array]:
    """Calls the flat graph, so that nested arguments need no rebuilding."""
    state: dict[Any, Any] = {**program.state_dict, **program.constants}

    def argument(spec: Any) -> Any:
        if spec.kind != InputKind.USER_INPUT:
            stored = state[spec.target]
            return stored if spec.kind == InputKind.PARAMETER else stored.clone()
        is_tensor = isinstance(spec.arg, TensorArgument)
        return torch.tensor(feed[spec.arg.name]) if is_tensor else spec.arg.value

    signature = program.graph_signature
    with torch.no_grad():
        results = program.graph_module(*map(argument, signature.input_specs))
    return [
        to_array(torch.as_tensor(result))
        for result, spec in zip(results, signature.output_specs, strict=True)
        if spec.kind == OutputKind.USER_OUTPUT and not isinstance(spec.arg, ConstantArgument)
    ]
