"""Steps of int16 arithmetic along rows, whose every range is known without calibration."""

import math

from edge8.exporters.plan.choice import Step, Steps
from edge8.exporters.plan.encoding import Encoding

# RSQRT interpolates in a table that has an entry for every so many codes.
TABLE_STEP = 128
# Below this many codes, a number is too coarse to be worth dividing by.
FEWEST_CODES = 8
# The rough reciprocal can be a few per cent too large.
OVERSHOOT = 1.1


def up_to(limit: float) -> Encoding:
    return Encoding.covering(0, limit, bits=16)


class RowSteps:
    """Call it with an op and its operands to add a step; it gives the step's name."""

    def __init__(self, *reads: Encoding) -> None:
        self.steps: Steps = ()
        self.encodings = {f"x{i or ''}": encoding for i, encoding in enumerate(reads)}

    def __call__(self, op: str, *operands: str | float, into: Encoding, **attributes: float) -> str:
        name = f"t{len(self.steps)}"
        self.steps += (Step(name, op, operands, attributes, into),)
        self.encodings[name] = into
        return name

    def product(self, a: str, b: str | float, limit: float) -> str:
        """`a · b`, which is known to stay within `limit`."""
        return self("Mul", a, b, into=up_to(limit))

    def rough_rsqrt(self, x: str, floor: float) -> str:
        """About `1 / sqrt(max(x, floor))`. It is poor within the table's first few steps."""
        return self("Rsqrt", x, into=up_to(floor**-0.5))

    def rsqrt(self, x: str) -> str:
        """With a rough q, `x·q²` is near 1, where the table is good: `q · rsqrt(x·q²)` is right."""
        reads = self.encodings[x]
        rough = self.rough_rsqrt(x, FEWEST_CODES * reads.scale)
        root = self.product(x, rough, OVERSHOOT * math.sqrt(reads.high))
        factor = self.rough_rsqrt(self.product(root, rough, 4.0), 1 / 16)
        return self.product(rough, factor, self.encodings[rough].high)

    def log(self, p: str) -> str:
        """Of a probability. With u = p^(1/16), ln p is near 8·(u - 1/u): at 0.01, within 1.4%."""
        t = self.rsqrt(self.rsqrt(self.rsqrt(p)))
        u = self.rsqrt(t)
        return self.product(self("Sub", u, self.product(t, u, 2.0), into=up_to(2.0)), 8.0, 16.0)

    def over_rms(self, x: str, width: int, epsilon: float) -> str:
        """With any r > 0, and u = r·x:  x / sqrt(mean(x²) + ε) = u / sqrt(mean(u²) + ε·r²)

        Rows can differ in size a thousandfold, and their squares then do not fit 16 bits. So r
        divides each row by about its largest element.
        """
        reads = self.encodings[x]
        floor = max(TABLE_STEP * reads.scale, math.sqrt(epsilon))
        root = self.rough_rsqrt(self("RowMax", self("Abs", x, into=reads), into=reads), floor)
        r = self.product(root, root, 1 / floor)
        u = self.product(x, r, OVERSHOOT)
        padding = epsilon / floor**2
        powers = up_to(OVERSHOOT**2 + padding)
        power = self("RowSum", self.product(u, u, OVERSHOOT**2), factor=1 / width, into=powers)
        if padding > powers.scale:
            small = self.product(r, math.sqrt(epsilon), math.sqrt(padding))
            power = self("Add", power, self.product(small, small, padding), into=powers)
        return self.product(u, self.rsqrt(power), OVERSHOOT * math.sqrt(width))
