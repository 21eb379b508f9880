"""`edge8.quantize`: from a model and samples to int8 files and their report."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import onnx_ir as ir
import torch

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.lengths import find_lengths
from edge8.calibration.data.options import TaskName
from edge8.calibration.data.read import DataOptions, Samples
from edge8.calibration.pipeline import EFFORTS, Request, pipelines_for
from edge8.calibration.training.prepared import Prepared
from edge8.calibration.training.rounds import Training
from edge8.capture import proved_graph
from edge8.deployment import Hardware
from edge8.exporters.boundary import Feed, Pixels
from edge8.exporters.errors import Edge8Error, naming_shortages, shortage
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.folder import generates
from edge8.exporters.sources.quantizers import has_quantizers
from edge8.exporters.targets.catalogue import DEFAULT_TARGETS, find_targets
from edge8.exporters.targets.target import Board, Target
from edge8.exporters.tflite.write import check_ops
from edge8.job import Job
from edge8.output import PathLike, check_writable
from edge8.reports.build import build_report
from edge8.reports.candidate import Written, size_and_parts
from edge8.reports.context import Context
from edge8.reports.metrics.budget import Budget
from edge8.reports.report import FILE_NAMES, Report
from edge8.reports.tasks.recognition import find_task
from edge8.reports.tasks.values import Classification, Embedding
from edge8.result import Result
from edge8.split import Split, hold_back
from edge8.subject import Subject
from edge8.trial import Trial, trial_size

LANGUAGE_FLAGS = (
    "a language model's folder takes --data, --validate, --samples, --target, --context, "
    "--weight-bits, --max-flash, --min-agreement, --effort, --seed and --device. Drop the others."
)
CHECKPOINTS = ".edge8-training"
IO_BITS = {"float": None, "int8": 8, "uint8": 8, "int16": 16}


@naming_shortages()
def quantize(
    model: Any,
    data: Any,
    targets: str | Sequence[str] = DEFAULT_TARGETS,
    *,
    validate: Any = None,
    labels: Any = None,
    data_labels: Any = None,
    task: TaskName | None = None,
    classes: PathLike | None = None,
    weights: PathLike | None = None,
    options: DataOptions | None = None,
    budget: Budget | None = None,
    weight_bits: Literal[4, 8] = 8,
    context: int | None = None,
    keep_float: str | Sequence[str] = (),
    precision: Literal["auto", "int8"] = "auto",
    effort: Literal["fast", "default", "thorough"] = "default",
    train_steps: int | None = None,
    swap_activations: bool = False,
    io: Literal["float", "int8", "uint8", "int16"] = "float",
    hardware: Hardware | None = None,
    assume_vnni: bool = False,
    seed: int = 0,
    device: str = "cpu",
    out: PathLike | None = None,
    save_plans: bool = False,
    command: str | None = None,
) -> Result:
    """Quantise the model for each target, and measure each written file on its runtime.

    `labels` go with `validate`, or with `data` if there is none. With `out`, the result is also
    saved there. A target that fails, collapses or misses the budget is recorded in the report
    (see `Report.ok`); only a fault that stops every target is raised.
    """
    prepared = model if isinstance(model, Prepared) else None
    if prepared:
        planning = keep_float, weight_bits != 8, precision != "auto", effort != "default"
        replanned = any((*planning, io != "float", train_steps, swap_activations))
        targets = _target_of(prepared, targets, replanned)
        model, own = prepared.origin.model, prepared.origin.settings
        weights, options = weights or own.get("weights"), options or own.get("options")
        task, classes = task or own.get("task"), classes or own.get("classes")
    budget, options, hardware = budget or Budget(), options or DataOptions(), hardware or Hardware()
    _check_settings(precision, effort, io, device, weight_bits, train_steps)
    hardware.check(chosen := find_targets(targets, assume_vnni))
    chosen = [target.with_weights_of(weight_bits) for target in hardware.with_costs(chosen)]
    if generates(model):
        given = labels, data_labels, task, classes, weights, train_steps, hardware.on
        asked = keep_float, save_plans, swap_activations, io != "float", precision != "auto"
        plain = options == DataOptions(samples=options.samples)
        if any(x is not None for x in given) or any(asked) or not plain:
            raise Edge8Error(LANGUAGE_FLAGS)
        if out is not None:
            check_writable(out)
        from edge8.language import LanguageJob  # torch's exporter takes a second to load

        texts = LanguageJob(Path(model), chosen, budget, context, weight_bits, effort, seed, device)
        result = texts.run(data, validate, options.samples, command)
        if out is not None:
            result.save(out)
        return result
    if context is not None:
        raise Edge8Error("--context is for the folder of a language model. Leave it out.")
    subject = Subject.open(model, data, weights, options, task)
    source, options = subject.source, subject.options
    scratch = TemporaryDirectory(prefix="edge8-")
    folder = Path(scratch.name)
    checkpoints = None if out is None else Path(out, CHECKPOINTS)
    paths = {t: folder / "files" / f"{source.stem}.{t.name}{t.suffix}" for t in chosen}
    own_labels = labels if validate is None and data_labels is None else data_labels
    samples = subject.read(own_labels)
    for name in (*(path.name for path in paths.values()), *FILE_NAMES) if out is not None else ():
        check_writable(Path(out or "", name), (*source.files, *samples.files))

    with torch.inference_mode(False):
        captured = source.capture(samples.examples(any_batch=not options.shapes))
        reference = open_file(float_file := captured.float_file(folder))
        samples, state = subject.streamed(samples, captured, reference), captured.state
        judge = find_task(task, classes, source.hints, reference, samples)
        read = partial(subject.validation, validate, labels, samples, state, reference)
        split = Split.of(samples, reference, budget, validate, read, judge)
        graph, learnt = proved_graph(captured, samples.examples(), reference.run)
        rounds = has_quantizers(captured.model)  # equalizing would change its scales
        example = example_batch(graph, samples, options.shapes)
        lengths = find_lengths(split.calibration, options.lengths, reference.run)
        example = lengths.examples(example)[0] if lengths else example
        request = Request(
            replace(EFFORTS[effort], survey=0) if rounds else EFFORTS[effort],
            _listed(keep_float),
            only_int8=precision == "int8",
            io_bits=IO_BITS[io],
            preprocessing=_with_pixels(samples, example)
            if io == "uint8"
            else samples.preprocessing,
            board=Board(hardware.macs, hardware.memory_mode, budget.max_ram, hardware.cpu),
            seed=seed,
            device=device,
            state=state,
            splits=not isinstance(judge, Classification | Embedding),
            lengths=lengths,
            learnt=learnt,
            focus=judge.focus if judge and budget.min_sqnr is None else None,
        )
        refused = _refusals(graph, example, paths)
        del captured  # and the runtime that it may hold
        training, taught, tried = None, split.calibration, split.calibration
        if request.effort.trains or swap_activations or train_steps:
            if len(tried) < 2:
                raise Edge8Error("there are too few samples to keep some from training. Give more.")
            taught, tried = hold_back(tried)
            training = Training(train_steps, swap_activations, checkpoints)
        pipelines = {} if prepared else pipelines_for(graph, taught, example, request, chosen)
        work = (
            prepared.origin.work if prepared else max(p.statistics.work for p in pipelines.values())
        )

        tried = tried.spread(trial_size(work, budget, request.effort, judge))
        reported = len(samples) - len(split.calibration) or len(tried)
        trial = Trial(
            reference, size_and_parts(float_file)[1], tried, budget, reported, work, judge
        )
        trial = replace(trial, optimism=0) if training else trial  # its samples are fresh
        job = Job(pipelines, trial, folder, hardware, training, prepared)
        written = _run(job, paths, refused)
        del job, pipelines  # the report needs their memory

    validation = split.validation()
    names = [target.name for target in chosen]
    about = Context(
        command or f"edge8.quantize({source.stem}, data, {names}, seed={seed})",
        source.stem,
        {
            "model": source.digest(),
            "data": samples.digest(),
            "validation data": validation.digest(),
        },
        samples.preprocessing,
        held_back=validate is None,
        calibrated=split.calibration.distinct,
    )
    # Only tracing shows whether separate validation data has left the calibrated ranges.
    brief = EFFORTS[effort].quick and validate is None
    report = build_report(reference, written, validation, budget, about, brief, judge, graph)
    result = _result(report, written, scratch, (*source.files, *samples.files, *validation.files))
    if out is not None:
        result.save(out, save_plans)
    if checkpoints and training:
        shutil.rmtree(checkpoints, ignore_errors=True)
    return result


def _result(
    report: Report,
    written: Sequence[Written],
    scratch: TemporaryDirectory[str],
    inputs: tuple[Path, ...],
) -> Result:
    made = {file.target.name: file for file in written if file.target and file.plan}
    files = {name: file.path for name, file in made.items()}
    plans = {name: file.plan for name, file in made.items() if file.plan}
    drafts = {name: file.draft for name, file in made.items() if file.draft}
    failed = tuple(file.path for file in written if not file.plan)
    return Result(report, files, plans, scratch, inputs, failed, drafts)


def _target_of(prepared: Prepared, targets: str | Sequence[str], replanned: bool) -> str:
    own = prepared.network.start.target
    assert own
    if targets is not DEFAULT_TARGETS and _listed(targets) != [own.name]:
        raise Edge8Error(
            f"the model was prepared for {own.name}. Prepare it again for another target."
        )
    if replanned:
        raise Edge8Error(
            "a prepared model's plan is settled. Give keep_float, precision, effort, io, "
            "weight_bits, train_steps and swap_activations to edge8.prepare."
        )
    return own.name


def _refusals(graph: ir.Model, example: Feed, targets: Collection[Target]) -> dict[Target, str]:
    """The targets whose format cannot hold the graph, found before the long work."""
    lite = [target for target in targets if target.suffix == ".tflite"]
    try:
        if lite:
            check_ops(graph, example)
    except Edge8Error as fault:
        if len(lite) == len(targets):
            raise
        return dict.fromkeys(lite, str(fault))
    return {}


def _run(job: Job, paths: Mapping[Target, Path], refused: Mapping[Target, str]) -> list[Written]:
    """Memory limits are meant for the small devices if there are any, else for every file."""
    any_small = any(target.integer_boundary for target in paths)

    def run(target: Target, path: Path) -> Written:
        if target in refused:
            return Written(path, target, failure=refused[target])
        try:
            return job.run(target, path, target.integer_boundary or not any_small)
        except Exception as fault:  # even a bug in one writer must not cost the other files
            if len(paths) == 1 or isinstance(fault, OSError) or shortage(fault):
                raise
            message = str(fault) if isinstance(fault, Edge8Error) else repr(fault)
            return Written(path, target, failure=message)

    return [*starmap(run, paths.items())]


def _with_pixels(samples: Samples, example: Feed) -> dict[str, Any]:
    """The record of preprocessing. A model that takes whole numbers leaves nothing to fold in."""
    record = samples.preprocessing
    if "mean" not in record:
        raise Edge8Error(
            "--io uint8 takes a camera's pixels, so edge8 must know how they become the model's "
            "input. Give --preprocess, or --mean and --std. If the data is not images, use "
            "--io int8."
        )
    return record | {Pixels.MARK: True} if example[record["input"]].dtype.kind == "f" else record


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _check_settings(
    precision: str, effort: str, io: str, device: str, weight_bits: int, train_steps: int | None
) -> None:
    if train_steps is not None and (not isinstance(train_steps, int) or train_steps < 1):
        raise Edge8Error(f"train_steps is {train_steps!r}. Give a whole number above zero.")
    if weight_bits not in (4, 8):
        raise Edge8Error(f"weight_bits is {weight_bits!r}. Choose 4 or 8.")
    for name, value, allowed in (
        ("precision", precision, ("auto", "int8")),
        ("effort", effort, tuple(EFFORTS)),
        ("io", io, tuple(IO_BITS)),
    ):
        if value not in allowed:
            raise Edge8Error(f"{name} is {value!r}. Choose from: {', '.join(allowed)}.")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as fault:
        raise Edge8Error(f"torch cannot use the device {device!r} ({fault}). Use cpu.") from fault
