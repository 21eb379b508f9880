"""Forms around one sigmoid: `x·σ(z)`, where z is a few integer steps fitted to the layer's range.

They suit any function that lies between 0 and x, as SiLU, GELU and Mish do.
"""

from collections.abc import Callable

import numpy as np

from edge8.exporters.boundary import Array
from edge8.exporters.ops.function import Function
from edge8.exporters.plan.choice import Steps
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms.accuracy import grid
from edge8.exporters.plan.forms.recipe import Recipe

# Beyond this, a sigmoid's code no longer changes.
REACH = {8: 6.3, 16: 11.0}
NEWTON_STEPS = 4
SMOOTH = ("silu", "swish", "gelu", "gelu_tanh", "mish", "custom")


def sigmoid_gate(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """z = a·x, which is exact for SiLU and Swish."""
    match _fit(function, reads, lambda x: [x]):
        case [a] if a > 0:
            add = Recipe(reads)
            return _gated(add, add.scaled("x", a), writes)
    return None


def bent_gate(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """z = a·leaky(x, α) + b, which is close to Mish."""
    match _fit(function, reads, lambda x: [np.maximum(x, 0), np.minimum(x, 0), np.ones_like(x)]):
        case [right, left, b] if right > 0 and left > 0 and abs(b) > 1e-3:
            add, reach = Recipe(reads), REACH[reads.bits]
            edge = (reach + abs(b)) / right
            bent = add("LeakyRelu", "x", within=(-edge, edge), alpha=left / right)
            z = add("Add", add.scaled(bent, right), b, within=(-reach, reach))
            return _gated(add, z, writes)
    return None


def cubic_gate(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """z = a·x + b·x³, which is close to GELU. Its steps saturate once z has."""
    match _fit(function, reads, lambda x: [x, x**3]):
        case [a, b] if a > 0 and b > 1e-4 * a:
            add, reach = Recipe(reads), REACH[reads.bits]
            edge = min(reach / a, (reach / b) ** (1 / 3))
            even = add("Add", add("Mul", "x", "x", within=(0, edge**2)), a / b)
            odd = add("Mul", "x", b, within=(-b * edge, b * edge))
            return _gated(add, add("Mul", even, odd, within=(-reach, reach)), writes)
    return None


def softened_relu(function: Function, reads: Encoding, writes: Encoding) -> Steps | None:
    """Softplus is within 0.0004 of `relu(x) + 2.51·σ(−0.984·|x| − 0.965)`."""
    if function.name != "softplus":
        return None
    add, reach = Recipe(reads), REACH[reads.bits]
    size = add("LeakyRelu", "x", within=(0, reach), alpha=-1.0)
    bump = add("Sigmoid", add("Add", add("Mul", size, -0.984), -0.965))
    add("Add", add.scaled(bump, 2.51), add("Relu", "x", within=(0, writes.high)), into=writes)
    return add.finish(writes)


def _gated(add: Recipe, z: str, writes: Encoding) -> Steps | None:
    add("Mul", "x", add("Sigmoid", z), into=writes)
    return add.finish(writes)


def _fit(function: Function, reads: Encoding, terms: Callable[[Array], list[Array]]) -> list[float]:
    """The least-squares factor of each term of z; none if the function is not x times a gate."""
    if function.name not in SMOOTH:
        return []
    x = grid(reads)[grid(reads) != 0]
    gate = function.at(x) / x
    if not (np.all((gate > -1e-6) & (gate < 1 + 1e-6)) and np.any(gate * (1 - gate) > 1e-4)):
        return []
    basis, near = np.stack(terms(x), 1), gate.clip(1e-9, 1 - 1e-9)
    z = np.log(near / (1 - near))
    for _ in range(NEWTON_STEPS):
        slope = near * (1 - near)
        aim = x * (slope * z + gate - near)
        factors = np.linalg.lstsq(basis * (x * slope)[:, None], aim)[0]
        z = basis @ factors
        near = (1 + np.tanh(z / 2)) / 2
    return [*map(float, factors)]
