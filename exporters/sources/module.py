"""A `torch.nn.Module` as a source. The module is left as it was found."""

import copy
import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edge8.exporters.boundary import Array, Feed, State, without_batch
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.buffers import changing_buffers, idle_states
from edge8.exporters.sources.fake_quantization import with_frozen_quantizers
from edge8.exporters.sources.limits import ALREADY_QUANTIZED, check_tensor_size
from edge8.exporters.sources.source import Captured, Forward, Source
from edge8.exporters.sources.standard import captured, standardize
from edge8.exporters.sources.torch_graph import (
    REMEDY,
    UNEXPORTABLE,
    export_graph,
    name_boundary,
    named_tensors,
    to_array,
)
from edge8.exporters.sources.torch_internals import own_buffers

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def open_module(module: nn.Module, name: str | None = None, files: tuple[Path, ...] = ()) -> Source:
    module = unwrapped(module)
    name = name or type(module).__name__
    stem = re.split(r"[:.]", name)[-1].lower()
    with blamed_on(name, "it cannot be copied as float32", "Call .float().cpu() on it first."):
        _check_module(module)
        module = with_frozen_quantizers(_as_float32(module))

    buffers: dict[str, str] = {}  # the path of each that is a state, by its input's name

    def call(feed: Feed) -> list[tuple[str, Tensor]]:
        given = ", ".join(f"{key} {array.dtype}{list(array.shape)}" for key, array in feed.items())
        remedy = "Give data of the shape and type that it takes, or say which with --shape."
        with blamed_on(name, f"it fails on {given}", remedy), _evaluating(module):
            return _Flat(module, list(feed), buffers).named(*map(torch.tensor, feed.values()))

    def run(feed: Feed) -> list[Array]:
        return [to_array(tensor) for _, tensor in call(feed)]

    def accepts(feed: Feed) -> bool:
        try:
            with _BatchesOnly():
                call(feed)
        except Edge8Error:
            return False
        return True

    def export(example: Feed, dynamic: dict[str, list[int]]) -> ir.Model:
        outputs = [output for output, _ in call(example)]
        with blamed_on(name, UNEXPORTABLE, REMEDY):
            if not outputs:
                raise Edge8Error("it returns no tensor. Make forward return its results.")
            model = _export(module, example, dynamic, buffers)
            name_boundary(model, list(example), outputs)
            standardize(model)
        _strip_wrapper(model)
        return model

    def find_state(example: Feed, idle: Sequence[str]) -> State:
        buffers.clear()
        # Silence would leave a past of zeros as it is.
        tensors = [torch.tensor(x + (x.dtype.kind == "f")) for x in example.values()]
        with suppress(Exception), _evaluating(module):  # the export says what is wrong
            paths = changing_buffers(module, lambda: _Flat(module, list(example), {})(*tensors))
            buffers.update(
                {
                    path.replace(".", "_"): path
                    for path in paths
                    if path.replace(".", "_") not in idle
                }
            )
        initial = {key: to_array(module.get_buffer(path)) for key, path in buffers.items()}
        return State(tuple((key, f"{key}_out") for key in buffers), initial)

    def capture(given: Sequence[Feed], idle: Sequence[str] = ()) -> Captured:
        examples, state = (
            given,
            find_state({key: x[:1] if x.ndim else x for key, x in given[0].items()}, idle),
        )
        if state.pairs:
            examples = [
                {key: x[:1] if x.ndim else x for key, x in feed.items()} | state.initial
                for feed in examples
            ]
        keys = list(examples[0])

        def run_given(feed: Feed) -> list[Array]:
            return run({key: without_batch(feed[key], examples[0][key].ndim) for key in keys})

        for batches in (
            examples,
            [
                {
                    key: x[:1] if len({len(np.atleast_1d(f[key])) for f in examples}) > 1 else x
                    for key, x in feed.items()
                }
                for feed in examples
            ],
        ):
            varying = {key: _varying_axes([feed[key] for feed in batches]) for key in keys}
            batches = sorted(batches, key=lambda feed: -sum(feed[key].size for key in keys))
            free_batch = any(0 in axes for axes in varying.values())
            try:
                model = export(batches[0], varying)
            except Edge8Error:
                if free_batch:
                    continue
                raise
            if unused := idle_states(model.graph, state.pairs) if state.pairs else ():
                return capture(given, [*idle, *unused])
            if not any(varying.values()) or _generalizes(model, varying, batches, run):
                return replace(captured(model, stem, run_given), state=state)
            if not free_batch:
                break  # or else the batch size may be at fault, and is fixed on the second try
        raise Edge8Error(
            f"{name}: the samples differ in size, but it loops or branches on the size, so torch "
            "can export it for one size only. Pad or crop the samples to one size."
        )

    return Source(stem, files, _forward(module, accepts), capture, lambda: _digest(module))


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch.compile or a data-parallel wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


class _Flat(nn.Module):
    """Tensors in, a tuple of tensors out."""

    def __init__(self, module: nn.Module, names: Sequence[str], buffers: Mapping[str, str]) -> None:
        super().__init__()
        self.wrapped, self.states = module, {key: buffers[key] for key in names if key in buffers}
        names = [name for name in names if name not in buffers]
        forward = _forward(module)
        # Arguments go by position for as long as they can, since hooks may read them so.
        known = forward.any_keyword and not forward.any_positional and not forward.names
        by_name = known or any(name in forward.names for name in names)
        leading = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(names, forward.positional, strict=False)
        )
        self.keywords = list(names[len(list(leading)) :]) if by_name else []

    def named(self, *tensors: Tensor) -> list[tuple[str, Tensor]]:
        count = len(tensors) - len(self.states)
        split = count - len(self.keywords)
        keywords = dict(zip(self.keywords, tensors[split:count], strict=True))
        if not self.states:
            return named_tensors(self.wrapped(*tensors[:split], **keywords))
        held = {
            path: x.clone() for path, x in zip(self.states.values(), tensors[count:], strict=True)
        }
        results = named_tensors(
            torch.func.functional_call(self.wrapped, held, tensors[:split], keywords)
        )
        return results + [(f"{key}_out", held[path]) for key, path in self.states.items()]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in self.named(*tensors))


class _BatchesOnly(torch.overrides.TorchFunctionMode):
    """Convolutions also take a lone sample, which would pass an image off as a batch of rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CONVOLUTIONS and len(args) > 1 and args[0].ndim < args[1].ndim:
            raise ValueError("no batch axis")
        return func(*args, **(kwargs or {}))


def _forward(module: nn.Module, accepts: Callable[[Feed], bool] = lambda _: True) -> Forward:
    parameters = inspect.signature(module.forward).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Forward(
        names=tuple(p.name for p in named),
        required=sum(p.default is p.empty for p in named),
        positional=tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
        any_positional=inspect.Parameter.VAR_POSITIONAL in kinds,
        any_keyword=inspect.Parameter.VAR_KEYWORD in kinds,
        accepts=accepts,
    )


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while; then each part's own mode and buffers, and the random state."""
    modes = {part: part.training for part in module.modules()}
    buffers = {part: dict(own_buffers(part)) for part in modes}
    try:
        module.eval()
        for part, own in buffers.items():
            own_buffers(part).update({k: b.clone() for k, b in own.items() if b is not None})
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for part, mode in modes.items():  # parents first; `train` may do more than set the flag
            own_buffers(part).update(buffers[part])
            if part.training != mode:
                part.train(mode)


def _check_module(module: nn.Module) -> None:
    for path, part in module.named_modules():
        in_float = type(part).__name__.endswith("FloatFunctional")
        if re.match(r"torch\.ao\.nn\..*quantized", type(part).__module__) and not in_float:
            raise Edge8Error(
                ALREADY_QUANTIZED.format(f"{path} is a quantised {type(part).__name__}")
            )
        if isinstance(part, torch.jit.ScriptModule):
            raise Edge8Error("torch cannot export TorchScript. Give the module before scripting.")
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Edge8Error(f"{path} has no values yet. Load its weights first.")
        check_tensor_size(path, tensor.shape)


def _as_float32(module: nn.Module) -> nn.Module:
    if all(
        tensor.is_cpu and (tensor.dtype == torch.float32 or not tensor.is_floating_point())
        for tensor in (*module.parameters(), *module.buffers())
    ):
        return module
    return copy.deepcopy(module).cpu().float()


def _varying_axes(arrays: Sequence[Array]) -> list[int]:
    sizes = zip(*(array.shape for array in arrays), strict=True)
    return [axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1]


def _export(
    module: nn.Module, example: Feed, varying: dict[str, list[int]], buffers: Mapping[str, str]
) -> ir.Model:
    dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying.values())
    with _evaluating(module):
        return export_graph(
            _Flat(module, list(example), buffers).eval(),
            tuple(map(torch.tensor, example.values())),
            (dynamic,) if any(dynamic) else None,
        )


def _strip_wrapper(model: ir.Model) -> None:
    taken = {value.name for node in model.graph for value in (*node.inputs, *node.outputs) if value}
    for name, value in list(model.graph.initializers.items()):
        if name.removeprefix("wrapped.") not in taken:
            value.name = name.removeprefix("wrapped.")
    for node in model.graph.all_nodes():
        if path := node.metadata_props.pop("module", "").partition(".")[2]:
            node.metadata_props["module"] = path


def _generalizes(
    model: ir.Model,
    varying: dict[str, list[int]],
    batches: Sequence[Feed],
    run: Callable[[Feed], list[Array]],
) -> bool:
    """torch may call an axis dynamic though the graph holds only for the size that it traced."""
    graph = captured(model, "dynamic")
    if any(isinstance(s.shape[axis], int) for s in graph.inputs for axis in varying[s.name]):
        return False

    def agrees(feed: Feed) -> bool:
        try:
            pairs = zip(graph.run(feed), run(feed), strict=True)
        except Edge8Error:
            return False
        return all(
            ours.shape == theirs.shape
            and np.allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max(initial=0))
            for ours, theirs in pairs
        )

    # If even the traced size disagrees, as in a model that draws random numbers, size is no cause.
    return all(map(agrees, batches[1:])) or not agrees(batches[0])


def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor):
            digest.update(name.encode() + to_array(tensor).tobytes())
    return digest.hexdigest()
