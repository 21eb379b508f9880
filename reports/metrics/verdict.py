"""Whether a file does the float model's job, and whether the data can show that."""

from collections.abc import Iterator
from typing import Literal

from edge8.reports.generation import Generation
from edge8.reports.metrics.budget import Budget, Shortfall, shortfalls
from edge8.reports.metrics.fidelity import Fidelity, varying_levels
from edge8.reports.metrics.tally import RUINED_SQNR
from edge8.reports.render.terminal import counted

Verdict = Literal["ok", "budget met", "budget missed", "unproven", "poor", "collapsed", "failed"]

COLLAPSE, POOR, UNPROVEN = "collapse", "poor", "unproven"
COLLAPSED_SQNR = 6.0  # the error is half the size of the output
COLLAPSED_AGREEMENT = 75.0
COLLAPSED_RESPONSE = 0.05
# The error is a quarter the size of what varies, which leaves an R² of 0.94.
POOR_SQNR = 12.0
POOR_AGREEMENT, MOST_RUINED = 90.0, 2.0
COLLAPSED_TASK = 50.0
# At the first, about one token in four changes.
POOR_KL, COLLAPSED_KL, FEWEST_TOKENS = 0.2, 1.0, 100
GROWTH = 6.0  # dB
# Distinct samples: those that the report measured, and those with the ones that calibration saw.
FEWEST_MEASURED, FEWEST_IN_ALL = 10, 30


def judged(
    budget: Budget, fidelity: Fidelity, missed: list[Shortfall], calibrated: int | None = None
) -> tuple[Shortfall, ...]:
    """All that speaks against a file, the gravest first. `missed` are the budget's limits."""
    collapsed = [Shortfall(COLLAPSE, reason) for reason in collapses(fidelity)][:1]
    poor = [] if collapsed or _is_accepted(budget, fidelity, missed) else [*flaws(fidelity)][:1]
    doubt = [] if collapsed or poor else [*doubts(fidelity, calibrated)][:1]
    return (
        *collapsed,
        *missed,
        *(Shortfall(POOR, reason) for reason in poor),
        *(Shortfall(UNPROVEN, reason) for reason in doubt),
    )


def judged_generation(budget: Budget, found: Generation, size: int) -> tuple[Shortfall, ...]:
    missed, kl = shortfalls(budget, found, flash=size), found.kl.value
    accepted = budget.min_agreement is not None and not missed
    reason = f"its KL divergence from the float model is {kl:.2f}"
    if kl > COLLAPSED_KL:
        return Shortfall(COLLAPSE, reason), *missed
    if kl > POOR_KL and not accepted:
        return *missed, Shortfall(POOR, f"{reason}, and may be {POOR_KL}")
    few = Shortfall(UNPROVEN, f"it was measured on only {found.tokens} tokens. Give more text")
    return *missed, *[few] * (found.tokens < FEWEST_TOKENS)


def verdict(faults: tuple[Shortfall, ...], budget: Budget) -> Verdict:
    if not faults:
        return "budget met" if budget.limits else "ok"
    words: dict[str, Verdict] = {COLLAPSE: "collapsed", POOR: "poor", UNPROVEN: "unproven"}
    return words.get(faults[0].limit, "budget missed")


def _is_accepted(budget: Budget, fidelity: Fidelity, missed: list[Shortfall]) -> bool:
    """The user's own limit on accuracy stands in for ours, if it holds on what varies."""
    limits = budget.accuracy_limits
    if not limits or any(shortfall.limit in limits for shortfall in missed):
        return False
    if "min_metric" in limits or (
        (fidelity.class_scores or fidelity.task) and limits.keys() - {"min_sqnr"}
    ):
        return True
    varying = fidelity.varying_sqnr
    return "min_sqnr" in limits and (varying is None or varying >= limits["min_sqnr"])


def falls_short(fidelity: Fidelity, least: float) -> Iterator[str]:
    """If a task's figure is decisive, and clearly under this."""
    if (
        (task := fidelity.task)
        and task.decisive
        and task.kept
        and (task.kept.value.high or task.kept.value.value) < least
    ):
        yield f"{task.kept.name} is only {task.kept.value.value:.1f}%"


def grows(fidelity: Fidelity) -> bool:
    """Whether the end of the streams has several times the noise of what comes before."""
    levels = [stretch.sqnr for stretch in fidelity.over_time]
    return len(levels) > 2 and levels[-1] < min(levels[:-2]) - GROWTH


def flaws(fidelity: Fidelity) -> Iterator[str]:
    yield from falls_short(fidelity, POOR_AGREEMENT)
    if (task := fidelity.task) and task.felt_sqnr is not None and task.felt_sqnr < POOR_SQNR:
        yield f"what the task reads has {task.felt_sqnr:.1f} dB, and needs {POOR_SQNR:g}"
    if (clear := fidelity.clear_agreement) and (clear.high or 0) < POOR_AGREEMENT:
        yield f"it keeps only {clear.value:.1f}% of the float model's decisions, near-ties apart"
    level, what = min(varying_levels(fidelity.outputs), default=(POOR_SQNR, ""))
    if level < POOR_SQNR and (fidelity.distinct or 0) >= FEWEST_MEASURED:
        yield f"{what} has {level:.1f} dB on what varies between samples, and needs {POOR_SQNR:g}"
    if grows(fidelity) and (last := fidelity.over_time[-1]).sqnr < POOR_SQNR:
        yield f"its error grows with time, to {last.sqnr:.1f} dB from frame {last.first} on"
    if (fidelity.ruined or 0) > MOST_RUINED:
        yield f"{fidelity.ruined:.1f}% of the samples are under {RUINED_SQNR:g} dB"


def doubts(fidelity: Fidelity, calibrated: int | None) -> Iterator[str]:
    measured, remedy = fidelity.distinct or 0, "Give 50 or more samples that differ"
    copies = ", as near-copies count as one" * (measured < fidelity.samples)
    if calibrated is not None and calibrated + measured < FEWEST_IN_ALL:
        yield f"the data has only {calibrated + measured} distinct samples{copies}. {remedy}"
    if measured < FEWEST_MEASURED:
        yield f"it was measured on only {counted(measured, 'distinct sample')}{copies}. {remedy}"
    if (task := fidelity.task) and task.decisive:
        if not task.kept:
            yield "the float model finds nothing in these samples. Give some in which it does"
    elif all(output.varying_sqnr is None for output in fidelity.outputs):
        yield f"the float model gives the same result for every sample. {remedy} in their result"


def collapses(fidelity: Fidelity) -> Iterator[str]:
    for output in fidelity.outputs:
        name = f"output {output.name!r}"
        if output.non_finite:
            yield f"{name} holds {output.non_finite} values that are NaN or infinite"
        if output.by_task:
            continue
        if output.equal is not None:
            if (output.equal.high or 0) < COLLAPSED_AGREEMENT:
                yield f"only {output.equal.value:.1f}% of {name} equals the float model's"
            continue
        levels = [(name, output.sqnr), *((f"{p.name!r} in {name}", p.sqnr) for p in output.parts)]
        for what, sqnr in levels:
            if sqnr.value < COLLAPSED_SQNR:
                yield f"{what} is mostly noise, at an SQNR of {sqnr.value:.1f} dB"
        if output.response is not None and output.response < COLLAPSED_RESPONSE:
            yield f"{name} is the same whatever the input, and the float model's is not"
    yield from falls_short(fidelity, COLLAPSED_TASK)
    agreement = fidelity.agreement
    if fidelity.class_scores and agreement and (agreement.high or 0) < COLLAPSED_AGREEMENT:
        yield f"it agrees with the float model on only {agreement.value:.1f}% of decisions"
