"""Inputs that the data does not give: settings, which are fixed, and state, which is fed back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edge8.exporters.boundary import Array, Feed, State, TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources.source import Captured, Forward, Source
from edge8.exporters.sources.standard import captured

Shapes = Mapping[str, tuple[int, ...]]
# What tells a state's two names apart, as in h_in and h_out, or state and stateN.
SIDE = re.compile(
    r"(?i)(?<![a-z])(in|out|input|output|new|next|prev|old|past|present|key_values)(?![a-z])"
    r"|(?-i:(?<=[a-z])(N|In|Out)$)|(?<=^[hc])[0n]$"
)


def with_settings(source: Source, values: Mapping[str, Any]) -> Source:
    """The inputs become constants, and what they decide is folded."""
    if not values:
        return source
    _check_names(source, values, "--set")
    specs = {spec.name: spec for spec in source.inputs or ()}
    fixed = {name: _setting(name, value, specs.get(name)) for name, value in values.items()}

    def capture(examples: Sequence[Feed]) -> Captured:
        from onnxscript.optimizer import fold_constants

        whole = source.capture([feed | fixed for feed in examples])
        graph = whole.model.graph
        for value in [value for value in graph.inputs if value.name in fixed]:
            graph.inputs.remove(value)
            value.const_value = ir.tensor(fixed[str(value.name)], name=value.name)
            value.shape = ir.Shape(value.const_value.shape.numpy())
            graph.register_initializer(value)
        fold_constants(whole.model)
        common.RemoveUnusedNodesPass()(whole.model)
        common.NameFixPass()(whole.model)
        part = captured(whole.model, source.stem, lambda feed: whole.run(feed | fixed))
        return replace(part, state=whole.state)

    return replace(source, expects=_without(source, fixed), capture=capture)


def with_state(source: Source, pairs: Mapping[str, str], shapes: Shapes) -> Source:
    """Each pair's input and output come last, in the pairs' order. It starts at zero."""
    if not pairs:
        return source
    _check_names(source, pairs, "--state")
    specs = {spec.name: spec for spec in source.inputs or ()}
    zeros = {name: _zeros(name, specs.get(name), shapes.get(name)) for name in pairs}

    def capture(examples: Sequence[Feed]) -> Captured:
        feeds = [{name: x[:1] for name, x in feed.items()} | zeros for feed in examples]
        whole = source.capture(feeds)
        names = [spec.name for spec in whole.outputs]
        if unknown := [name for name in pairs.values() if name not in names]:
            raise Edge8Error(
                f"--state names {unknown[0]!r}, but the outputs are {', '.join(names)}."
            )
        if len({*pairs.values()}) == len(names):
            raise Edge8Error("--state names every output, which leaves none to judge. Add one.")
        results = dict(zip(names, whole.run(feeds[0]), strict=True))
        for name, result in pairs.items():
            if results[result].shape != zeros[name].shape:
                raise Edge8Error(
                    f"the state {name!r} is {list(zeros[name].shape)}, and {result!r} is "
                    f"{list(results[result].shape)}. A pair needs one shape; see --shape."
                )
        state = State((*whole.state.pairs, *pairs.items()), {**whole.state.initial, **zeros})
        graph, moved = whole.model.graph, False
        for side, last in zip(
            (graph.inputs, graph.outputs), zip(*state.pairs, strict=True), strict=True
        ):
            ordered = sorted(side, key=lambda v: last.index(v.name) if v.name in last else -1)
            moved |= ordered != [*side]
            side[:] = ordered
        order = [names.index(str(value.name)) for value in graph.outputs]

        def run(feed: Feed) -> list[Array]:
            outputs = whole.run(feed)
            return [outputs[index] for index in order]

        return replace(captured(whole.model, source.stem, run) if moved else whole, state=state)

    return replace(source, expects=_without(source, pairs), capture=capture)


def obvious_state(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """The further inputs that have one output of their name and shape."""

    def stem(spec: TensorSpec) -> str:
        return re.sub(r"[\W_]", "", SIDE.sub("", spec.name)).lower()

    def fits(x: TensorSpec, y: TensorSpec) -> bool:
        sizes = zip(x.shape, y.shape, strict=False)
        same = all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in sizes)
        return same and (stem(x), x.dtype, len(x.shape)) == (stem(y), y.dtype, len(y.shape))

    found = {
        x.name: [y.name for y in outputs if fits(x, y)]
        for x in inputs[1:]
        if stem(x) and _is_sized(x)
    }
    pairs = {name: matches[0] for name, matches in found.items() if len(matches) == 1}
    return pairs if len({*pairs.values()}) == len(pairs) < len(outputs) else {}


def _is_sized(spec: TensorSpec) -> bool:
    """One dynamic axis is the batch."""
    return sum(isinstance(size, str) for size in spec.shape) <= 1


def _zeros(name: str, spec: TensorSpec | None, shape: tuple[int, ...] | None) -> Array:
    if shape is None and not (spec and _is_sized(spec)):
        raise Edge8Error(f"nothing gives the state {name!r} its shape. Give --shape {name}=…")
    sizes = (
        shape or [size if isinstance(size, int) else 1 for size in spec.shape if spec]
        if spec
        else shape
    )
    return np.zeros(sizes or (), spec.dtype if spec else np.float32)


def _setting(name: str, value: Any, spec: TensorSpec | None) -> Array:
    array = np.asarray(value)
    if spec is None:
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    typed = array.astype(spec.dtype) if array.dtype.kind in "biuf" else None
    sizes = [size if isinstance(size, int) else 1 for size in spec.shape]
    fits = array.size in (1, np.prod(sizes)) or (len(sizes) == 1 and isinstance(spec.shape[0], str))
    if typed is None or not fits or (spec.dtype.kind != "f" and (typed != array).any()):
        raise Edge8Error(
            f"--set {name} is {array.tolist()}, and the input takes {spec.dtype} of the shape "
            f"{list(spec.shape)}. Give such numbers, with commas between them."
        )
    return (
        np.full(sizes, typed.item()).astype(spec.dtype)
        if array.size == 1
        else typed.reshape(-1, *sizes[1:])
    )


def _check_names(source: Source, names: Mapping[str, Any], flag: str) -> None:
    expects = source.expects
    known = expects.names if isinstance(expects, Forward) else [spec.name for spec in expects]
    if unknown := [name for name in names if name not in known]:
        raise Edge8Error(f"{flag} names {unknown[0]!r}, but the inputs are {', '.join(known)}.")
    if len(names) == len(known):
        raise Edge8Error(f"{flag} names every input, which leaves none for the data.")


def _without(source: Source, given: Mapping[str, Any]) -> tuple[TensorSpec, ...] | Forward:
    expects = source.expects
    if not isinstance(expects, Forward):
        return tuple(spec for spec in expects if spec.name not in given)
    required = [name for name in expects.names[: expects.required] if name not in given]
    names = tuple(name for name in expects.names if name not in given)
    return replace(expects, names=names, required=len(required), accepts=lambda _: True)
