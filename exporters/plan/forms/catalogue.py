"""The forms that an activation can take between two encodings.

A form is a function that gives the steps, or None where it does not apply. A target lists the
forms that it runs well. Besides ONNX's ops, a step may be one of those in `ops/steps.py`.
"""

from dataclasses import dataclass
from functools import lru_cache

from edge8.exporters.errors import Edge8Error
from edge8.exporters.ops.function import ELEMENTWISE, Function
from edge8.exporters.plan.choice import Form
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms import exact, gates, tables
from edge8.exporters.plan.forms.accuracy import deviation
from edge8.exporters.plan.forms.pieces import COUNTS, pieces
from edge8.exporters.plan.forms.recipe import FormBuilder, widened
from edge8.exporters.targets.catalogue import names_where
from edge8.exporters.targets.target import Target

# In steps of an output of 8 or 16 bits: an error too small for a dearer form to be worth its time,
# and one too large for the result to be the function (4% of the output's range).
NEGLIGIBLE = {8: 0.3, 16: 12.0}
UNUSABLE = {8: 10.0, 16: 2560.0}

_OF_EITHER_WIDTH: dict[str, FormBuilder] = {
    "fixed kernel": exact.fixed_kernel,
    "ramp": exact.ramp,
    "sigmoid gate": gates.sigmoid_gate,
    "bent gate": gates.bent_gate,
    "cubic gate": gates.cubic_gate,
    "softened relu": gates.softened_relu,
}

FORMS: dict[str, FormBuilder] = {
    "saturate": exact.saturate,
    "clip": exact.clip,
    "threshold": exact.threshold,
    "unit Elu kernel": exact.unit_elu,
    "scaled Elu": exact.scaled_elu,
    "saturating gate": exact.saturating_gate,
    "lookup": tables.lookup,
    "fused table": tables.fused_table,
    "fused gate": tables.fused_gate,
    **_OF_EITHER_WIDTH,
    **{f"{name} in int16": widened(build) for name, build in _OF_EITHER_WIDTH.items()},
    **{f"{op} kernel": exact.kernel(op) for op in ELEMENTWISE},
    **{f"{count} pieces": pieces(count) for count in COUNTS},
}


@dataclass(frozen=True)
class Offer:
    """A form, and its worst error before rounding, in output steps."""

    form: Form
    error: float


@lru_cache(maxsize=4096)
def offers(
    target: Target, function: Function, reads: Encoding, writes: Encoding
) -> tuple[Offer, ...]:
    """The forms worth choosing between, fastest first. Each is more accurate than the last."""
    times = target.narrow_forms if reads.bits == 8 else target.wide_forms
    found: list[Offer] = []
    for name in sorted(times, key=times.__getitem__):
        if (steps := FORMS[name](function, reads, writes)) is None:
            continue
        error = deviation(steps, function, reads, writes)
        if not found or error < 0.9 * found[-1].error:
            found.append(Offer(Form(name, steps), error))
        if error <= NEGLIGIBLE[writes.bits]:
            break
    usable = [offer for offer in found if offer.error < UNUSABLE[writes.bits]]
    return tuple(usable or found[-1:])


def check_usable(
    target: Target, function: Function, reads: Encoding, writes: Encoding, where: str
) -> None:
    """Refuse a function that none of the target's forms follows over this range."""
    best = offers(target, function, reads, writes)[-1]
    if best.error >= UNUSABLE[writes.bits]:
        raise Edge8Error(
            f"{where}: {target.name} has no integer form of this function for inputs from "
            f"{reads.low:.3g} to {reads.high:.3g}. The closest, {best.form.name}, is off by "
            f"{best.error * writes.scale:.3g}, which is {best.error / 2**writes.bits:.0%} of the "
            "output's range. Use a smoother function, or a target that has a table for any: "
            f"{names_where(lambda other: 'lookup' in other.narrow_forms)}."
        )
