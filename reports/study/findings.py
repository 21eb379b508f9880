"""The study in words, tables and plots. `position` picks one of its targets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from scipy import stats

from edge8.reports.render.plots import Axis, Plot
from edge8.reports.study.record import ActivationResult, CurveAndSlope, FormResult, Spread

HEADINGS = (
    "activation", "fastest form", "worst", "RMS", "an element",
    "float %", "int8 %", "SQNR dB", "network",
)  # fmt: skip
RIVALS = {"gelu": "GELU", "silu": "SiLU"}
TEST_IMAGES = 599


def method(seeds: int) -> str:
    return (
        "Worst and RMS error are over the 256 codes from −8 to 8, in steps of the output; "
        "rounding alone gives up to 0.5. Accuracy, the logits' SQNR and the time for one image "
        "are of a small network on handwritten digits in int8 wherever the target can be: mean and "
        f"standard deviation over {seeds} seed{'s' * (seeds > 1)}."
    )


def table(subjects: Sequence[ActivationResult], position: int) -> list[list[str]]:
    rows = [list(HEADINGS)]
    for subject in subjects:
        on = subject.targets[position]
        alone, whole = ["–"] * 4, ["failed", "–", "–"]
        for form in on.forms[:1]:
            errors = f"{form.worst_error:.2f}", f"{form.rms_error:.2f}"
            alone = [form.form, *errors, str(form.time_per_element or "–")]
        if net := on.network:
            whole = [f"{net.accuracy:.1f}", f"{net.sqnr:.1f}", str(net.latency or "–")]
        rows.append([subject.name, *alone, f"{subject.float_accuracy:.1f}", *whole])
    return rows


def remarks(subjects: Sequence[ActivationResult], position: int) -> Iterator[str]:
    """How ReLU compares with its rivals, and what failed or was cut short."""
    found = {subject.name: subject.targets[position] for subject in subjects}
    networks = {name: on.network for name, on in found.items() if on.network}
    for name, title in RIVALS.items():
        if (relu := networks.get("relu")) and (rival := networks.get(name)):
            yield (
                f"{title} {_compared(rival.sqnr, relu.sqnr)}: {rival.sqnr:.1f} dB against "
                f"{relu.sqnr:.1f}, and {rival.drop:.2f} points of accuracy lost against "
                f"{relu.drop:.2f}."
            )
    if counts := [n.samples for n in networks.values() if n.samples < TEST_IMAGES]:
        yield f"The emulator ran as few as {min(counts)} of the {TEST_IMAGES} test images."
    yield from (f"{name} failed: {on.failure}" for name, on in found.items() if on.failure)


def _compared(rival: Spread, relu: Spread) -> str:
    """A difference counts once it passes Welch's t-test at 95%."""
    if rival.deviation is None or relu.deviation is None:
        return "beside ReLU, on one seed"
    if not stats.ttest_ind(rival.values, relu.values, equal_var=False).pvalue < 0.05:
        return "cannot be told from ReLU"
    return f"comes through int8 {'better' if rival.mean > relu.mean else 'worse'} than ReLU"


def listed(ops: Sequence[str]) -> str:
    counted = (op if count == 1 else f"{count} × {op}" for op, count in Counter(ops).items())
    return ", ".join(counted) or "none"


@dataclass(frozen=True)
class Drawing(Plot):
    curve: str
    slope: str
    stairs: str


def drawing(curve: CurveAndSlope, forms: Sequence[FormResult]) -> Drawing:
    plot = Plot(Axis.over(curve.x, tight=True), Axis.over([*curve.y, *curve.slope]))
    points = [
        (edge, y)
        for form in forms[:1]
        for (x, after), y in zip(pairwise(form.inputs), form.outputs, strict=False)
        if curve.x[0] <= x <= curve.x[-1]
        for edge in (x - (after - x) / 2, x + (after - x) / 2)
    ]
    lines = plot.path(curve.x, curve.y), plot.path(curve.x, curve.slope)
    stairs = plot.path([x for x, _ in points], [y for _, y in points])
    return Drawing(plot.across, plot.up, *lines, stairs)
