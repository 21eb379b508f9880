"""Forms that are a table of 256 codes, written out or made by XNNPACK as it loads the file."""

import numpy as np

from edge8.exporters.ops.function import Function
from edge8.exporters.plan.choice import Step, Steps
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms.accuracy import wanted
from edge8.exporters.targets.litert import FUSABLE


def lookup(function: Function, reads: Encoding, writes: Encoding) -> Steps:
    table = {"values": wanted(function, reads, writes).tolist(), "scale": reads.scale}
    return (Step("y", "Lookup", ("x",), table | {"zero_point": reads.zero_point}, writes),)


def fused_table(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """A float chain between two conversions, which XNNPACK evaluates once for each code."""
    steps = function.steps
    if function.name == "softplus" and reads.high < 80:
        steps = _chain(("Exp",), ("Add", 1.0), ("Log",))
    elif function.name == "step":
        steps = _chain(("Mul", 4 / reads.scale), ("Add", 2.0), ("Max", 0.0), ("Min", 1.0))
    return steps if _is_fusable(steps, room=8) else None


def fused_gate(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """`x · gate(x)` reads x twice, which XNNPACK fuses only if the product is in int8."""
    *gate, product = function.steps
    if function.name == "mish":
        gate = [*_chain(("Min", 20.0), ("Exp",), ("Add", 1.0), ("Log",), ("Tanh",))]
    elif not gate or product.op != "Mul" or set(product.operands) != {"x", gate[-1].name}:
        return None
    encoding = Encoding.of_constant(np.nan_to_num(Function("gate", tuple(gate)).at(reads.levels)))
    delegated = 2**-16 <= reads.scale * encoding.scale / writes.scale < 256
    if not (delegated and _is_fusable(tuple(gate), room=7)):
        return None
    rounded = Step("rounded", "Convert", (gate[-1].name,), encoding=encoding)
    return (*gate, rounded, Step("product", "Mul", ("x", "rounded"), encoding=writes))


def _chain(*links: tuple[str] | tuple[str, float]) -> Steps:
    """Float steps, each of which reads the one before."""
    names = ["x", *(f"t{i}" for i in range(len(links)))]
    return tuple(Step(names[i + 1], op, (names[i], *rest)) for i, (op, *rest) in enumerate(links))


def _is_fusable(steps: Steps, room: int) -> bool:
    names = ["x", *(step.name for step in steps)]
    linked = all(
        [operand for operand in step.operands if isinstance(operand, str)] == [previous]
        for step, previous in zip(steps, names, strict=False)
    )
    return linked and sum(FUSABLE.get(step.op, room + 1) for step in steps) <= room
