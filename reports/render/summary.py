"""The verdict in words and figures, which every form of the report shares."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from edge8.reports.diagnosis.record import Finding
from edge8.reports.metrics.budget import flag
from edge8.reports.metrics.intervals import EXACT_DB, Estimate
from edge8.reports.metrics.verdict import COLLAPSE, POOR, UNPROVEN, grows
from edge8.reports.record import FileReport, Results, Speed
from edge8.reports.render.terminal import counted
from edge8.reports.tasks.metric import Score

LEADS = {COLLAPSE: "Collapsed", POOR: "Poor", UNPROVEN: "Unproven"}
OWN_ADVICE = (
    "Check that calibration had samples like these, and the same preprocessing. If the error is "
    "acceptable, say so with --min-sqnr or --min-agreement. If not, train with --effort thorough."
)
FOREIGN_ADVICE = "Quantise the float model with edge8, or state what you accept with a budget."


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str = ""


def db(value: float) -> str:
    return "exact" if value >= EXACT_DB else f"{value:.1f} dB"


def ms(value: float) -> str:
    if value < 0.1:
        return f"{1000 * value:.3g} µs"
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def span(estimate: Estimate, form: str = ".1f") -> str:
    return "" if estimate.low is None else f"{estimate.low:{form}} to {estimate.high:{form}}"


def titles(report: Results) -> list[str]:
    """Targets where they tell the files apart, else file names."""
    targets = [file.target for file in report.files if file.target]
    return targets if len(set(targets)) == len(report.files) else [f.name for f in report.files]


def headline(report: Results) -> str:
    bad = [(t, f) for t, f in zip(titles(report), report.files, strict=True) if not f.ok]
    if bad:
        verbs = {"budget missed": "missed the budget", "poor": "is poor", "unproven": "is unproven"}
        return "; ".join(f"{t} {verbs.get(f.verdict, f.verdict)}" for t, f in bad)
    subject = "The file" if len(report.files) == 1 else "Every file"
    if report.budget:
        return f"{subject} meets the budget"
    # With no budget there is nothing to pass, so the figures speak.
    if texts := [file.generation for file in report.files if file.generation]:
        lowest = min(text.agreement.value for text in texts)
        return f"{subject} reaches {lowest:.1f}% agreement against float"
    measured = [file.fidelity for file in report.files if file.fidelity]
    if scores := [f.task.kept for f in measured if f.task and f.task.decisive and f.task.kept]:
        least = min(scores, key=lambda score: score.value.value)
        return f"{subject} reaches {least.value.value:.1f}% {least.name} against float"
    agreements = [f.agreement.value for f in measured if f.agreement and f.class_scores]
    levels = [f.worst_sqnr for f in measured if not all(output.equal for output in f.outputs)]
    if levels and min(levels) >= EXACT_DB:
        return f"{subject} matches float exactly"
    reached = [f"{min(agreements):.1f}% agreement"] if agreements else []
    reached += [db(min(levels))] if levels else []
    return f"{subject} reaches {' and '.join(reached)} against float"


def basis(report: Results) -> str:
    source = " held back from the data, since none was given to validate on"
    limits = " ".join(f"{flag(name)} {limit:.10g}" for name, limit in report.budget.items())
    return (
        f"Measured on {counted(report.samples, 'sample')}{source * report.context.held_back}. "
        f"Ranges are 95% intervals. {f'Budget: {limits}' if limits else 'No budget was set'}. "
        + _judged_as(report)
    )


def _judged_as(report: Results) -> str:
    if any(file.generation for file in report.files):
        return "A sample is a window of text, read token by token through the cache."
    if not (task := next((f.fidelity.task for f in report.files if f.fidelity), None)):
        return "It is judged by signal and noise; --task names a task to judge it by."
    return (
        f"The task is {task.name}"
        + ", as the model shows; --task names another" * task.recognised
        + "."
    )


def score_figures(score: Score) -> Iterator[Figure]:
    form = ".1f" if score.unit else ".4f"
    shown = f"{score.value.value:{form}}{score.unit}"
    if score.reference is None or score.drop is None:
        yield Figure(
            score.name, shown, "; ".join(filter(None, (span(score.value, form), score.detail)))
        )
        return
    yield Figure(score.name, shown, f"float {score.reference:{form}}{score.unit}")
    chance = (score.drop.low or 0) <= 0 <= (score.drop.high or 0) and score.drop.low is not None
    detail = span(score.drop) + ", within noise" * chance
    yield Figure(f"{score.name} drop", f"{score.drop.value:.1f} pt", detail)


def accuracy_figures(report: Results, file: FileReport) -> Iterator[Figure]:
    if (found := file.fidelity) is None:
        return
    task = found.task
    decisive = bool(task and task.decisive)
    scores = [found.kept, *(task.others if task else ())]
    if not (task or found.class_scores or "min_agreement" in report.budget):
        scores = []
    for score in filter(None, scores):
        yield from score_figures(score)
    for score in filter(None, task.labelled if task else [found.accuracy]):
        twice = task and task.kept and task.kept.name == score.name
        yield from score_figures(replace(score, name=f"{score.name} on labels") if twice else score)
    if task and task.felt_sqnr is not None:
        yield Figure("felt SQNR", db(task.felt_sqnr), "on what the task reads")
    if not all(output.equal or output.by_task for output in found.outputs):
        yield Figure("SQNR", db(found.sqnr.value), span(found.sqnr))
    if found.worst_sqnr < found.sqnr.value and not decisive:
        yield Figure("worst part", db(found.worst_sqnr))
    if found.varying_sqnr is not None:
        yield Figure("on what varies", db(found.varying_sqnr), "worst part or column")
    if found.worst_sample_sqnr is not None and found.samples > 1:
        yield Figure("worst sample", db(found.worst_sample_sqnr))
    if found.over_time:
        levels = ", ".join(f"{stretch.sqnr:.0f}" for stretch in found.over_time)
        detail = f"{levels} dB, up to frame {found.over_time[-1].last}"
        yield Figure("error over time", "grows" if grows(found) else "steady", detail)
    if found.cosine and not (decisive or (task and task.others)):
        yield Figure("cosine", f"{found.cosine.value:.4f}", span(found.cosine, ".4f"))
    if not decisive:
        yield Figure("largest error", f"{found.largest_error:.3g}")
    if file.metric is not None:
        before = report.reference.metric
        details = [
            span(file.metric_range, ".4g") if file.metric_range else "",
            "" if before is None else f"float {before:.4g}",
        ]
        yield Figure("your metric", f"{file.metric:.4g}", "; ".join(filter(None, details)))


def speed_figures(speed: Speed | None, prefix: str = "") -> Iterator[Figure]:
    if speed is None:
        return
    yield Figure(f"{prefix}latency", ms(speed.p50), f"p90 {ms(speed.p90)}")
    if speed.float_p50 and speed.float_p90:
        yield Figure(f"{prefix}float latency", ms(speed.float_p50), f"p90 {ms(speed.float_p90)}")
    if speed.speedup:
        yield Figure(f"{prefix}speed-up", f"{speed.speedup.value:.2f}×", span(speed.speedup, ".2f"))
    if (over := speed.float_tflite_speedup) and speed.float_tflite_p50:
        detail = f"{span(over, '.2f')}; that takes {ms(speed.float_tflite_p50)}"
        yield Figure("over float TFLite", f"{over.value:.2f}×", detail)


def figures(report: Results, file: FileReport) -> Iterator[Figure]:
    yield from accuracy_figures(report, file)
    if text := file.generation:
        yield Figure("KL", f"{text.kl.value:.4f}", span(text.kl, ".4f"))
        yield from score_figures(Score("agreement", text.agreement))
        yield Figure("perplexity", f"{text.perplexity:.2f}", f"float {text.float_perplexity:.2f}")
        yield Figure("prefill", f"{text.speed.prefill:,.0f} tokens/s", f"of {text.speed.tokens}")
        yield Figure("decode", f"{text.speed.decode:,.1f} tokens/s")
        yield Figure("peak memory", size(text.speed.memory))
    yield from speed_figures(file.speed)
    yield from speed_figures(file.device, "device ")
    if there := file.device_outputs:
        word = "identical" if there.identical else "match" if there.match else "differ"
        detail = f"{db(there.sqnr)} there and {db(there.host_sqnr)} here"
        yield Figure("device outputs", word, f"{detail}, on {counted(there.samples, 'sample')}")
    if file.estimated_instructions:
        yield Figure("instructions", f"{file.estimated_instructions:,}", "estimate")
    if file.size is not None:
        yield Figure("size", size(file.size), f"{file.size / report.reference.size:.0%} of float")
    if file.npu:
        yield Figure("NPU cycles", f"{file.npu.estimated_cycles:,}", "compiler's estimate")
        yield Figure("ops on the CPU", str(len(file.npu.fallbacks)))
    elif ops := file.placement:
        others = {"dynamic": ops.dynamic, "float": ops.floating, "undelegated": ops.undelegated}
        detail = ", ".join(f"{number} {kind}" for kind, number in others.items() if number)
        total = ops.integer + ops.dynamic + ops.floating
        yield Figure("integer ops", f"{ops.integer}/{total}", detail)
    if file.ram is not None:
        yield Figure("RAM", size(file.ram), f"{size(file.npu.sram)} SRAM" if file.npu else "arena")
    if file.flash is not None:
        yield Figure("flash", size(file.flash))


def problems(file: FileReport) -> Iterator[str]:
    """What a reader must not miss."""
    if file.failure:
        yield f"Failed: {file.failure}"
    for shortfall in file.shortfalls:
        yield f"{LEADS.get(shortfall.limit, 'Missed')}: {shortfall.message}."
    if file.verdict in ("poor", "collapsed"):
        yield file.advice or (OWN_ADVICE if file.frontier or file.notes else FOREIGN_ADVICE)
    if file.diagnosis and file.diagnosis.drift.warning:
        yield file.diagnosis.drift.warning
    if file.slower:
        yield file.slower
    if file.npu and (left := file.npu.fallbacks):
        ops = ", ".join(dict.fromkeys(fallback.op for fallback in left))
        yield f"The CPU keeps {counted(len(left), 'op')} ({ops}), which the cycles leave out."


def about_swaps(file: FileReport) -> Iterator[str]:
    if kinds := Counter(f"{swap.original} for {swap.stand_in}" for swap in file.swaps):
        listed = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common())
        yield f"Swapped: {listed}. The figures are against the original model."
    if file.swap_saving:
        yield f"--swap-activations would save an estimated {file.swap_saving:.0%} of the time."


def culprit(file: FileReport) -> Finding | None:
    """The layer to look at first, if accuracy falls short or that layer alone spoils it."""
    inaccurate = any(s.limit not in ("max_ram", "max_flash", UNPROVEN) for s in file.shortfalls)
    for worst in file.diagnosis.findings[:1] if file.diagnosis else ():
        by_signal = (
            not any(output.by_task for output in file.fidelity.outputs) if file.fidelity else True
        )
        if inaccurate or (by_signal and worst.share > 0.5 and worst.alone_sqnr < 20):
            return worst
    return None


def blame(finding: Finding) -> str:
    worst = f"Worst layer: {finding.layer} ({finding.share:.0%} of the noise). {finding.cause}"
    return f"{worst} {prospect(finding)}" if finding.remedy else worst


def prospect(finding: Finding) -> str:
    gain = "" if finding.gain is None else f", which gained {db(finding.gain)} in simulation"
    return f"To mend it, run edge8 quantize with these flags{gain}:"
