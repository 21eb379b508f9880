"""An elementwise function of one tensor, held as a short program of ONNX ops."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import op_of, sole_reader
from edge8.exporters.ops import arithmetic, curves
from edge8.exporters.ops.entry import Trait
from edge8.exporters.plan.choice import Step, Steps
from edge8.models.catalogue import ACTIVATIONS

ELEMENTWISE = arithmetic.OPS | curves.OPS


def run_steps(steps: Steps, x: Tensor) -> Tensor:
    results = {"x": x}
    for step in steps:
        operands = [results[o] if isinstance(o, str) else x.new_tensor(o) for o in step.operands]
        evaluate = ELEMENTWISE[step.op].evaluate  # only a cast from truth values has none
        results[step.name] = (
            evaluate(*operands, **step.attributes) if evaluate else operands[0].to(x.dtype)
        )
    return results[steps[-1].name]


def spelling(name: str, parameter: float) -> Steps | None:
    """How we spell an activation of the catalogue, whichever way its source did."""

    def one(op: str, *constants: float, **attributes: Any) -> Steps:
        return (Step("y", op, ("x", *constants), attributes),)

    def gated(*gate: Step) -> Steps:
        return (*gate, Step("y", "Mul", ("x", gate[-1].name)))

    return {
        "step": (Step("on", "GreaterOrEqual", ("x", 0.0)), Step("y", "Cast", ("on",), {"to": 1})),
        "sigmoid": one("Sigmoid"),
        "tanh": one("Tanh"),
        "relu": one("Relu"),
        "relu6": one("Clip", 0.0, 6.0),
        "leaky_relu": one("LeakyRelu", alpha=parameter),
        "elu": one("Elu", alpha=parameter),
        "selu": one("Selu"),
        "gelu": one("Gelu"),
        "gelu_tanh": one("Gelu", approximate="tanh"),
        "silu": gated(Step("gate", "Sigmoid", ("x",))),
        "swish": gated(Step("t", "Mul", ("x", parameter)), Step("gate", "Sigmoid", ("t",))),
        "mish": one("Mish"),
        "softplus": one("Softplus"),
        "hardsigmoid": one("HardSigmoid", alpha=1 / 6, beta=0.5),
        "hardswish": one("HardSwish"),
    }.get(name)


@dataclass(frozen=True, eq=False)
class Function:
    """`name` is the catalogue's, or "custom" for a function that it does not hold."""

    name: str
    steps: Steps

    def __call__(self, x: Tensor) -> Tensor:
        if self.name == "silu":  # torch's one kernel is quicker than our two steps
            return ACTIVATIONS[self.name].function(x)
        return run_steps(self.steps, x)

    def at(self, x: Any) -> Array:
        return self(torch.from_numpy(np.array(x, np.float64))).numpy()

    @cached_property
    def clips_to(self) -> tuple[float, float] | None:
        """The bounds, if the function only clips, to a range that holds zero."""
        match self.steps:
            case [Step(op="Relu")]:
                return 0.0, math.inf
            case [Step(op="Clip", operands=("x", float(low), float(high)))] if low <= 0 < high:
                return low, high
        return None

    @property
    def homogeneous(self) -> bool:
        """Whether `f(s·x) = s·f(x)` for every positive s."""
        return self.name in ("relu", "leaky_relu")

    @cached_property
    def jumps(self) -> bool:
        """Whether it may change where its slope does not say so."""
        return any(Trait.JUMPS in ELEMENTWISE[step.op].traits for step in self.steps)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """What the result never passes, for a function of the catalogue or a clip."""
        if self.name == "custom":
            return self.clips_to or (-math.inf, math.inf)
        y = self.at(np.append(np.linspace(-8, 8, 1025), [-1e4, 1e4]))
        low, high = min(float(np.nanmin(y)), 0), max(float(np.nanmax(y)), 0)
        return low if low > -10 else -math.inf, high if high < 10 else math.inf

    @cached_property
    def active(self) -> tuple[float, float]:
        """The interval beyond which the function is flat, to within 0.001."""
        x = np.linspace(0, 64, 1025)

        def edge(side: float) -> float:
            y = self.at(side * np.append(x, [1e2, 1e3, 1e4]))
            moving = np.flatnonzero(~(np.abs(y - y[-1]) < 1e-3))
            last = int(moving[-1]) + 1 if len(moving) else 0
            return side * (float(x[last]) if last < len(x) else math.inf)

        with np.errstate(invalid="ignore"):
            return edge(-1), edge(1)

    def to_json(self) -> str:
        steps = [[s.name, s.op, s.operands, s.attributes] for s in self.steps]
        return json.dumps([self.name, steps])


@lru_cache(maxsize=4096)
def function_from_json(text: str) -> Function:
    name, steps = json.loads(text)
    return Function(name, tuple(Step(n, op, tuple(operands), a) for n, op, operands, a in steps))


def function_of(node: ir.Node) -> Function:
    """The function of an Activation node."""
    return function_from_json(node.attributes["function"].as_string())


def recognise(steps: Sequence[Step]) -> Function:
    """Name a program by its values, so that spelling does not matter and constants do."""
    unnamed = Function("custom", tuple(steps))
    numbers = [
        float(number)
        for step in unnamed.steps
        for number in (*step.operands, *step.attributes.values())
        if isinstance(number, float) and math.isfinite(number)
    ]
    # The program's own constants are where a look-alike would part from the real thing.
    sizes = np.concatenate([np.linspace(0, 8, 65), np.geomspace(1e-3, 1e6, 46)])
    sizes = np.append(sizes, np.outer(np.abs(numbers), [0.5, 1, 2]))
    x = torch.from_numpy(np.append(sizes, -sizes))
    y = unnamed(x)
    overflowed = ~y.isfinite() & (x.abs() > 80)
    for name, activation in ACTIVATIONS.items():
        trials = [dict(activation.defaults)]
        if len(activation.defaults) == 1:
            trials += [dict.fromkeys(activation.defaults, number) for number in numbers]
        for trial in trials:
            close = torch.isclose(y, activation.function(x, **trial), rtol=1e-6, atol=1e-6)
            if (close | overflowed).all():
                parameter = next(iter(trial.values()), 0.0)
                return Function(name, spelling(name, parameter) or unnamed.steps)
    return unnamed


def following_function(value: ir.Value) -> Function | None:
    """The activation that alone reads this value, if one does."""
    reader = sole_reader(value)
    return function_of(reader) if reader and op_of(reader) == "Activation" else None


def past_clip(value: ir.Value) -> ir.Value:
    """The result of the clip that alone reads the value, or else the value itself."""
    function = following_function(value)
    return value.consumers()[0].outputs[0] if function and function.clips_to else value
