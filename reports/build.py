"""Measure written files against the float model, and gather the results into a report."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from edge8.calibration.data.samples import Samples
from edge8.calibration.data.scenes import with_scenes
from edge8.calibration.resources import one_thread, return_freed_memory
from edge8.exporters.boundary import Feed, filled
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.nodes import module_of, name_of
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.table import label_of
from edge8.exporters.plan.formats import DYNAMIC, FLOAT, INT8
from edge8.exporters.plan.plan import Plan
from edge8.exporters.progress import track
from edge8.exporters.runtimes.micro import MicroSession
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.write import broken_limits, write_float
from edge8.reports.candidate import (
    Candidate,
    Written,
    admit,
    fitting,
    is_onnx,
    nameless,
    size_and_parts,
)
from edge8.reports.context import Context
from edge8.reports.diagnosis.blocks import computes
from edge8.reports.diagnosis.diagnose import diagnose, float_plan
from edge8.reports.metrics import speed
from edge8.reports.metrics.budget import Budget, Shortfall, own_score, shortfalls, unmeasured
from edge8.reports.metrics.parts import Part
from edge8.reports.metrics.tally import measure_each
from edge8.reports.metrics.verdict import POOR, judged, verdict
from edge8.reports.profiling.timing import Latency, time_files
from edge8.reports.record import FloatFile, OpTime, WideLayer
from edge8.reports.report import Report
from edge8.reports.tasks.task import Task

TIMING_SECONDS, BRIEF_TIMING_SECONDS = 0.4, 0.1
NOT_TRACED = "For error by layer and time per op, give --validate, or leave out --effort fast."


@one_thread()
def build_report(
    float_file: Path | Runner,
    files: Sequence[Written],
    samples: Samples,
    budget: Budget | None = None,
    context: Context | None = None,
    brief: bool = False,
    task: Task | None = None,
    graph: ir.Model | None = None,
) -> Report:
    """A `brief` report looks inside a file only if its result needs explaining.

    `graph` is the float file's in canonical form, if the caller has that.
    """
    budget, context = budget or Budget(), context or Context()
    samples = with_scenes(samples)
    reference = float_file if isinstance(float_file, Runner) else open_file(float_file)
    float_file = reference.path
    float_size, parts = size_and_parts(float_file)
    reference.run(next(samples.batches(1)))  # a fault of the data is no file's

    opened = [admit(file, reference, samples) for file in files]
    candidates = [candidate for candidate in opened if isinstance(candidate, Candidate)]
    groups = defaultdict(list)
    for candidate in candidates:
        groups[candidate.samples].append(candidate)
    for taken, group in groups.items():
        measure_accuracy(reference, group, taken, parts, task)
    candidates = [candidate for candidate in candidates if candidate.found.fidelity]

    timed = [candidate for candidate in candidates if candidate.runner.timeable]
    feeds = [next(fitting(reference, one.runner, samples, True).batches(1)) for one in timed]
    feed = max(
        feeds, key=lambda own: [x.size for x in own.values()], default=next(samples.batches(1))
    )
    timed = [candidate for candidate in timed if candidate.runner.takes(feed)]
    seconds = BRIEF_TIMING_SECONDS if brief else TIMING_SECONDS
    latencies = measure_speed(reference, timed, feed, seconds)
    unplanned = cache(lambda: Plan(Program.of(graph)) if graph else float_plan(float_file))
    for candidate in timed if is_onnx(float_file) and not brief else ():
        if not is_onnx(candidate.file.path):
            with candidate.optional("The float TFLite file's speed"):
                against_float_tflite(candidate, reference, unplanned().model, feed)
    any_small = any(candidate.runner.target.integer_boundary for candidate in candidates)
    examined = []
    for candidate in candidates:
        with candidate.optional("Placement"):
            record_placement(candidate)
        describe(candidate, float_file.name)
        limit_memory = candidate.runner.target.integer_boundary or not any_small
        judge(candidate, budget, samples, limit_memory, context.calibrated)
        if brief and candidate.found.ok and not speed.is_slower(candidate.found.speed):
            candidate.caveat(NOT_TRACED)
        else:
            examined.append(candidate)
    float_ops = look_inside(reference, examined, latencies, samples, feed, unplanned)

    return Report(
        replace(context, model=context.model or float_file.name),
        FloatFile(
            float_file.name,
            float_size,
            own.value if (own := own_score(budget, reference, samples)) else None,
            float_ops,
        ),
        tuple(
            replace(item.found if isinstance(item, Candidate) else item, name=name)
            for item, name in zip(opened, distinct_names(files), strict=True)
        ),
        len(samples),
        budget.limits,
    )


def distinct_names(files: Sequence[Written]) -> Iterator[str]:
    """File names, with as few folders as tell them apart."""
    paths = [file.path.absolute().parts for file in files]
    for path in paths:
        others = [other for other in paths if other != path]
        depth = next(n for n in count(1) if all(other[-n:] != path[-n:] for other in others))
        yield "/".join(path[-depth:])


def measure_accuracy(
    reference: Runner,
    group: Sequence[Candidate],
    samples: Samples,
    parts: Sequence[Part],
    task: Task | None,
) -> None:
    try:
        results = measure_each(
            reference, [candidate.runner for candidate in group], samples, parts, task
        )
    except Edge8Error as fault:
        if len(group) == 1:
            message = nameless(nameless(fault, reference.path), group[0].file.path)
            return group[0].record(failure=message)
        for candidate in group:  # find the file at fault, and keep the others
            measure_accuracy(reference, [candidate], samples, parts, task)
        return None
    for candidate, fidelity in zip(group, results, strict=True):
        candidate.record(fidelity=fidelity)
    return None


def measure_speed(
    reference: Runner, timed: Sequence[Candidate], feed: Feed, seconds: float
) -> dict[Runner, Latency]:
    runners = [reference, *(candidate.runner for candidate in timed)]
    latencies = dict(zip(runners, time_files(runners, feed, seconds), strict=True)) if timed else {}
    for candidate in timed:
        own, baseline = latencies[candidate.runner], latencies[reference]
        candidate.record(speed=speed.speed_of(own, baseline, "this machine"))
    return latencies


def against_float_tflite(
    candidate: Candidate, reference: Runner, graph: ir.Model, feed: Feed
) -> None:
    """That file is what a user of LiteRT would otherwise ship."""
    runner, own = candidate.runner, candidate.found.speed
    assert own
    with TemporaryDirectory(prefix="edge8-", ignore_cleanup_errors=True) as folder:
        write_float(graph, path := Path(folder, "float.tflite"), filled(feed, runner.batch or 1))
        baseline, latency = time_files(
            [open_file(path, like=reference), runner], feed, BRIEF_TIMING_SECONDS
        )
    found = speed.speed_of(latency, baseline, own.where)
    candidate.record(
        speed=replace(own, float_tflite_p50=found.float_p50, float_tflite_speedup=found.speedup)
    )


def describe(candidate: Candidate, float_name: str) -> None:
    """Add what the file's maker knows, and say how far the figures hold."""
    file, vela, plan = candidate.file, candidate.file.vela, candidate.file.plan
    forms = Counter(c.form.name for c in plan.choices.values() if c.form) if plan else Counter()
    counted = (f"Nodes in the form {name!r}: {number}." for name, number in forms.items())
    candidate.record(notes=(*counted, *(plan.notes if plan else ()), *file.notes))
    candidate.record(swaps=plan.swaps if plan else (), swap_saving=file.swap_saving)
    candidate.record(frontier=file.frontier, advice=file.advice, device_outputs=file.device_outputs)
    for slot in (slot for slot in candidate.runner.output_slots if slot.further):
        pieces = ", ".join(part.port.name for part in (slot, *slot.further))
        candidate.caveat(
            f"One scale cannot hold {slot.port.part_of}, so the file gives it in parts: join "
            f"{pieces} along axis {slot.port.axis}."
        )
    ram, flash = speed.memory_of(vela or candidate.runner, plan)
    if ram is not None:
        candidate.record(npu=vela and speed.npu_of(vela), ram=ram, flash=flash)
    if isinstance(session := candidate.runner.session, MicroSession):
        candidate.record(estimated_instructions=plan and int(float(f"{plan.time:.2g}")))
        for limit in broken_limits(candidate.runner.target, session.file)[:1]:
            candidate.caveat(f"On a Cortex-M, {limit}")
        if not (plan and plan.board.cpu):
            candidate.caveat("The arena suits any Cortex-M. With --cpu it is sized for yours.")
    if candidate.runner.target.npu:
        candidate.caveat(
            "No host runtime executes Vela's output, so accuracy is that of the uncompiled file "
            "on LiteRT's reference kernels."
        )
    if file.device:
        names = [file.path.name, *([vela.compiled.name] if vela else [])]
        device = speed.on_device(file.device, names, float_name)
        candidate.record(device=device.speed, slower=device.slower)
        candidate.caveat(" ".join([f"Device latency is from {device.speed.where}.", *device.notes]))
    elif not candidate.runner.timeable:
        candidate.caveat("No latency is given: time on this machine says nothing of the device's.")


def judge(
    candidate: Candidate,
    budget: Budget,
    samples: Samples,
    limit_memory: bool,
    calibrated: int | None,
) -> None:
    """Memory limits are meant for the device targets if there are any, else for every file."""
    found = candidate.found
    assert found.fidelity
    if samples.dropped_labels:
        candidate.caveat(f"The labels in the data are not used: {samples.dropped_labels}.")
    metric = own_score(budget, candidate.runner, candidate.samples, interval=True)
    flash = (found.flash or found.size) if limit_memory else None
    missed = shortfalls(
        budget, found.fidelity, metric=metric.value if metric else None, ram=found.ram, flash=flash
    )
    if budget.max_ram is not None and limit_memory and found.ram is None:
        missed.append(unmeasured("max_ram", "only a microcontroller's or an Ethos-U's is known"))
    if (there := found.device_outputs) and not there.match:
        levels = f"{there.sqnr:.1f} dB there, and {there.host_sqnr:.1f} here"
        missed.insert(
            0, Shortfall(POOR, f"the device's outputs differ from this machine's: {levels}")
        )
        candidate.record(advice="Check the version of the device's runtime, and of its driver.")
    faults = judged(budget, found.fidelity, missed, calibrated)
    if metric:
        candidate.record(metric=metric.value, metric_range=metric)
    candidate.record(shortfalls=faults, verdict=verdict(faults, budget))


def record_placement(candidate: Candidate) -> None:
    placed = candidate.placed = candidate.runner.placement()
    if plan := candidate.file.plan:
        nodes = filter(computes, plan.model.graph)
        wide = [
            WideLayer(module_of(n) or name_of(n), label_of(n), plan.choice(n).kernel.name)
            for n in nodes
        ]
    else:
        kernels = {"float": FLOAT.name, "dynamic": DYNAMIC.name}
        wide = [WideLayer(op.name, op.op, kernels.get(op.kernel, INT8.name)) for op in placed]
    not_int8 = tuple(layer for layer in wide if not layer.kernel.startswith(INT8.name))
    candidate.record(placement=speed.placement_of(placed), not_int8=not_int8)


def look_inside(
    reference: Runner,
    candidates: Sequence[Candidate],
    latencies: Mapping[Runner, Latency],
    samples: Samples,
    feed: Feed,
    unplanned: Callable[[], Plan],
) -> tuple[OpTime, ...]:
    """Record error by layer and time per op. Gives the float model's ops."""
    gc.collect()  # a dropped graph is a cycle, and holds its weights until then
    timed = [candidate for candidate in candidates if candidate.runner in latencies]
    runners = [reference, *(candidate.runner for candidate in timed)] if timed else []

    with speed.ops_timed_meanwhile(runners, feed) as op_times:
        for one in track(candidates, "Tracing error", len(candidates)) if candidates else ():
            return_freed_memory()
            assert one.found.fidelity
            if one.file.vast and (one.found.ok or one.found.verdict == "unproven"):
                one.caveat("Its tensors are vast, so error is traced only if the file falls short.")
                continue
            if reference.session.random:
                one.caveat("Error is not traced along a network that draws random numbers.")
                continue
            with one.optional("Error along the network"):
                plan, sqnr = one.file.plan or unplanned(), one.found.fidelity.worst_sqnr
                one.record(
                    diagnosis=diagnose(
                        plan, one.runner, fitting(reference, one.runner, samples, True), sqnr
                    )
                )
    float_ops: tuple[OpTime, ...] = ()
    for one in timed:
        with one.optional("Time per op"):
            float_ops = speed.by_type(op_times[reference].result(), (), latencies[reference])
            times = op_times[one.runner].result()
            one.record(ops=speed.by_type(times, one.placed, latencies[one.runner]))
        found = one.found
        one.record(slower=found.slower or speed.why_slower(found.speed, found.ops, float_ops))
    return float_ops
