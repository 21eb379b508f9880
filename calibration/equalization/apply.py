"""Rewrites a graph so that chosen groups hold their equalized values. Its outputs do not change."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

import onnx_ir as ir

from edge8.calibration.equalization.fit import Equalization
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.checking import Check, float_run
from edge8.exporters.graph.layers import scale_inputs, scale_outputs
from edge8.exporters.graph.nodes import insert, name_of, operand, rank

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The member of a group that a value stands for. Within a border it may lack its shift."""

    member: ir.Value
    equalized: bool
    shifted: bool = True


def equalize(model: ir.Model, chosen: Iterable[Equalization]) -> tuple[ir.Model, dict[str, Origin]]:
    """Return a copy, and the origin of each value that is new or holds other numbers.

    A member keeps its name and comes to hold the equalized value, unless it enters over a border:
    then that value is a new one.
    """
    model = model.clone()
    nodes = {node.name: node for node in model.graph}
    values = ir.convenience.create_value_mapping(model.graph)
    places = {node: place for place, node in enumerate(model.graph)}
    origins: dict[str, Origin] = {}

    def cross(
        reader: ir.Node, x: ir.Value, axis: int, gain: Array, shift: Array, origin: Origin
    ) -> ir.Value:
        shape = (-1,) + (1,) * ((rank(x) or 1) - axis - 1)
        stem = (
            f"{origin.member.name}#{'equalized' if origin.equalized else f'restored{len(origins)}'}"
        )
        steps = (
            [("Mul", gain, f"{stem}#scaled"), ("Add", shift, stem)]
            if shift.any()
            else [("Mul", gain, stem)]
        )
        for op, vector, name in steps:
            x = insert(reader, op, [x, vector.reshape(shape)], x, name)
            origins[name] = replace(origin, shifted=name == stem)
            places[cast(ir.Node, x.producer())] = places[reader]
        return x

    for equalization in chosen:
        group, scale, shift = equalization.group, equalization.scale, equalization.shift
        origins |= {name_of(v): Origin(v, True) for v in group.axes if v not in group.entries}
        for writer in group.writers:
            scale_outputs(nodes[writer.name], 1 / scale, -shift / scale)
        for reader in group.readers:
            scale_inputs(nodes[reader.name], scale.astype("f4"), shift.astype("f4"))
        for member in group.entries:
            x, axis = values[name_of(member)], group.axes[member]
            uses, first = list(x.uses()), min(x.consumers(), key=places.__getitem__)
            y = cross(first, x, axis, 1 / scale, -shift / scale, Origin(member, True))
            for reader, position in uses:
                reader.replace_input_with(position, y)
        for node, position in group.exits:
            member, reader = operand(node, position), nodes[node.name]
            x, axis = operand(reader, position), group.axes[member]
            reader.replace_input_with(
                position, cross(reader, x, axis, scale, shift, Origin(member, False))
            )
    return model, origins


def proved(model: ir.Model, found: list[Equalization], feed: Feed) -> list[Equalization]:
    """Those that leave the float model's result as it was."""
    check = Check(float_run(model), [feed])

    def sound(some: list[Equalization]) -> list[Equalization]:
        if not some or check(float_run(equalize(model, some)[0])):
            return some
        if len(some) == 1:
            log.debug("Equalizing %s changed the result, and was undone.", [*some[0].group.axes])
            return []
        return sound(some[: len(some) // 2]) + sound(some[len(some) // 2 :])

    return sound(found) if found else []
