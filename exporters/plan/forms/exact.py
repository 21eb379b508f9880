"""Forms that spell the function itself in integer ops, so that only rounding errs."""

from dataclasses import replace

from edge8.exporters.ops.curves import SELU_ALPHA, SELU_GAIN
from edge8.exporters.ops.function import Function
from edge8.exporters.plan.choice import Step, Steps
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms.recipe import FormBuilder, Recipe


def saturate(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """No step at all: the output's range does the clipping."""
    return () if function.clips_to and writes.within(*function.clips_to) else None


def clip(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    return (replace(function.steps[0], encoding=writes),) if function.clips_to else None


def kernel(op: str) -> FormBuilder:
    """The runtime's own op, where it can write any encoding."""

    def build(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
        if function.name == "custom" or [step.op for step in function.steps] != [op]:
            return None
        add = Recipe(reads)
        add(op, "x", into=writes, **function.steps[0].attributes)
        return add.finish(writes)

    return build


def fixed_kernel(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """TFLite's sigmoid or tanh, whose encoding is fixed, and a conversion."""
    if function.name not in ("sigmoid", "tanh"):
        return None
    add = Recipe(reads)
    y = add(function.steps[0].op, "x")
    if reads.bits == 16:
        # ONNX Runtime would merge a plain conversion into the sigmoid, and QNN then ignore it.
        add("Mul", y, 1.0, into=writes)
    return add.finish(writes)


def unit_elu(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """TFLite's ELU, which has no α."""
    plain = function.name == "elu" and function.steps[0].attributes["alpha"] == 1
    return kernel("Elu")(function, reads, writes) if plain else None


def scaled_elu(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """`leaky(λ·elu(x), α)` is SELU, or ELU with any α."""
    if function.name not in ("elu", "selu"):
        return None
    alpha = function.steps[0].attributes.get("alpha", SELU_ALPHA)
    gain = SELU_GAIN if function.name == "selu" else 1.0
    add = Recipe(reads)
    unit = add("Elu", "x", within=(-1, writes.high / gain), alpha=1.0)
    add("LeakyRelu", add.scaled(unit, gain), into=writes, alpha=alpha)
    return add.finish(writes)


def threshold(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """Step: count the input's codes, saturating a few from zero; add one, saturating again."""
    if function.name != "step":
        return None
    add = Recipe(reads)
    few = Encoding.covering(-5 if reads.bits == 8 else -1, 0, reads.bits)
    count = add("Mul", "x", 1 / reads.scale, into=few)
    add("Add", count, 1.0, into=Encoding.covering(0, 1, reads.bits))
    return add.finish(writes)


def ramp(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """Hardsigmoid, and hardswish's gate, by an op that saturates where the ramp ends."""
    if function.name not in ("hardsigmoid", "hardswish"):
        return None
    add, gated = Recipe(reads), function.name == "hardswish"
    into = None if gated else writes
    if reads.bits == 8:
        gate = add("Mul", add("Add", "x", 3.0, within=(0, 6)), 1 / 6, into=into)
    else:
        gate = add("Add", add("Mul", "x", 1 / 6, within=(-0.5, 0.5)), 0.5, into=into)
    if gated:
        add("Mul", "x", gate, into=writes)
    return add.finish(writes)


def saturating_gate(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """Hardswish in two ops, where a file can read the same codes under two scales."""
    if function.name != "hardswish":
        return None
    shifted = Encoding.covering(0, min(reads.high + 3, 6))
    return (
        Step("ramp", "Add", ("x", 3.0), encoding=shifted),
        Step("gate", "Relabel", ("ramp",), {"factor": 1 / 6}, encoding=shifted.times(1 / 6)),
        Step("y", "Mul", ("x", "gate"), encoding=writes),
    )
