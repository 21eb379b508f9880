"""`edge8.quantize` for a causal language model's folder."""

import gc
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.calibration.data.stored import Spool
from edge8.calibration.data.windows import as_chats, read_windows
from edge8.calibration.equalization.rotation import equalize_gates, rotate_stream, rotate_values
from edge8.calibration.language import Rounded, plan_within, round_layers
from edge8.calibration.resources import return_freed_memory
from edge8.exporters.boundary import Array
from edge8.exporters.bundles import write_bundle
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.checking import LEAST_SQNR, float_run, sqnr
from edge8.exporters.graph.decoders import CHUNKS, absorb_rotations, feed_of, split_vocabulary
from edge8.exporters.graph.nodes import module_of, name_of, op_of, shape_of
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.generators import require
from edge8.exporters.sources.folder import stem_of
from edge8.exporters.sources.language import LanguageModel, Vocabulary
from edge8.exporters.sources.source import digest_files
from edge8.exporters.targets.catalogue import names_where
from edge8.exporters.targets.target import Target
from edge8.reports.context import Context
from edge8.reports.generation import REPLY_TOKENS, Generation, measure_generation
from edge8.reports.metrics.budget import Budget
from edge8.reports.metrics.verdict import judged_generation, verdict
from edge8.reports.record import FileReport, FloatFile, WideLayer
from edge8.reports.report import Report
from edge8.result import Result

CONTEXT, LONGEST_WINDOW = 1024, 256
# By effort, the windows that calibrate weights of 8 bits, and of 4.
WINDOWS = {"fast": (4, 8), "default": (16, 32), "thorough": (64, 160)}
MEASURED_WINDOWS = 4
PROMPTS = ("Why is the sky blue?", "Write a Python function that reverses a string.")


@dataclass(frozen=True)
class LanguageJob:
    folder: Path
    targets: Sequence[Target]
    budget: Budget
    context: int | None
    weight_bits: int
    effort: str
    seed: int
    device: str

    def run(self, data: Any, validate: Any, samples: int | None, command: str | None) -> Result:
        self._check()
        source = LanguageModel.open(self.folder)
        vocabulary, context = source.vocabulary, self._context(source.longest)
        floats = sum(weight.numel() for weight in source.module.parameters())
        tight = self.budget.max_flash is not None and self.budget.max_flash < 1.1 * floats + 2**20
        widths = (4,) if self.weight_bits == 4 else (4, 8) if tight else (8,)
        count, length = samples or WINDOWS[self.effort][4 in widths], min(context, LONGEST_WINDOW)
        if validate is None:
            windows = read_windows(data, vocabulary, length, count + MEASURED_WINDOWS)
            held = min(MEASURED_WINDOWS, math.ceil(len(windows) / 5))
            windows, measured = windows[:-held], windows[-held:]
        else:
            windows = read_windows(data, vocabulary, length, count)
            measured = read_windows(validate, vocabulary, length, samples or 2 * MEASURED_WINDOWS)
        expected = Spool()
        for window in measured:
            expected.append([source.logits(window)])
        prompts = {text: vocabulary.prompt(text) for text in PROMPTS}
        replies = {
            text: source.continuation(tokens, REPLY_TOKENS)
            for text, tokens in prompts.items()
            if len(tokens) + REPLY_TOKENS + min(CHUNKS) <= context
        }

        mixed = as_chats(windows, vocabulary)
        model, notes = self._graph(source, mixed, context, len(widths) > 1)
        feeds = [*map(feed_of, mixed)]
        options = round_layers(model, feeds, widths, self.seed, self.device)
        for name in options:  # only the codes are written
            value = model.graph.initializers[name]
            value.const_value = ir.Tensor(
                np.broadcast_to(np.float32(0), shape_of(value)), name=name
            )
        _collect()
        scratch, stem = TemporaryDirectory(prefix="edge8-"), stem_of(self.folder)
        paths, reports = {}, []
        for target in self.targets:
            assert target.bundle
            paths[target.name] = path = Path(
                scratch.name, f"{stem}.{target.name}{target.bundle.suffix}"
            )
            reports.append(self._write(model, options, target, vocabulary, context, path))
            _collect()
        del model, options  # the runners need their memory
        _collect()
        for index, path in enumerate(paths.values()):
            found = measure_generation(path, measured, expected, replies)
            reports[index] = self._judged(replace(reports[index], notes=notes), found)
        files = (self.folder / "config.json", *sorted(self.folder.glob("*.safetensors")))
        hashes = {"data": windows, "validation data": measured}
        about = Context(
            command or f"edge8.quantize({stem}, data, {[*paths]}, context={context})",
            stem,
            {
                "model": digest_files(files),
                **{k: hashlib.sha256(x.tobytes()).hexdigest() for k, x in hashes.items()},
            },
            {"context": context, "window": length},
            held_back=validate is None,
        )
        report = Report(
            about, FloatFile(stem, 4 * floats), tuple(reports), len(measured), self.budget.limits
        )
        texts = [Path(given) for given in (data, validate) if isinstance(given, str | Path)]
        return Result(report, paths, {}, scratch, (*self.folder.iterdir(), *texts))

    def _check(self) -> None:
        for target in self.targets:
            if not target.bundle:
                others = names_where(lambda other: other.bundle)
                raise Edge8Error(
                    f"{target.name} has no runner that generates. Choose {others}, "
                    "or give the model as a module, for a single pass."
                )
            for module in target.bundle.modules:
                require(module)
        if self.budget.limits.keys() - {"max_flash", "min_agreement"} or self.budget.metric:
            raise Edge8Error("a language model's budget has only --max-flash and --min-agreement.")

    def _context(self, longest: int | None) -> int:
        context = self.context or min(CONTEXT, longest or CONTEXT)
        if not 2 * min(CHUNKS) <= context <= (longest or context):
            raise Edge8Error(
                f"--context is {context}, and the model takes {2 * min(CHUNKS)} to {longest}."
            )
        return context

    def _graph(
        self, source: LanguageModel, windows: Array, context: int, mixes_bits: bool
    ) -> tuple[ir.Model, tuple[str, ...]]:
        wanted = source.logits(tried := windows[0, : 4 * min(CHUNKS)])
        model = canonicalize(source.capture())
        absorb_rotations(model, context)
        _collect()
        rotated = rotate_stream(model.graph)
        rotate_values(model.graph)
        equalize_gates(model, map(feed_of, windows[:2]))
        if mixes_bits:
            split_vocabulary(model.graph)
        _collect()
        if (level := sqnr(wanted, float_run(model)(feed_of(tried))[0])) < LEAST_SQNR:
            raise Edge8Error(
                f"{self.folder}: the exported logits differ from the model's ({level:.1f} dB), so "
                "nothing was written. edge8 does not cover its kind of attention. Give a module."
            )
        return model, ("The residual stream is rotated into the weights.",) * rotated

    def _write(
        self,
        model: ir.Model,
        options: dict[str, list[Rounded]],
        target: Target,
        vocabulary: Vocabulary,
        context: int,
        path: Path,
    ) -> FileReport:
        """A file holds more than its weights, and writing it shows how much."""
        limit = self.budget.max_flash or math.inf
        room, last = 0.98 * limit, None
        while True:
            plan, used = plan_within(model, options, room)
            plan = replace(plan, target=target, preprocessing={"context": context})
            if (size := write_bundle(plan, vocabulary, context, path)) <= limit or used == last:
                return _described(path, plan, size)
            room, last = min(room, used) - (size - limit), used
            _collect()

    def _judged(self, file: FileReport, found: Generation) -> FileReport:
        faults = judged_generation(self.budget, found, file.size or 0)
        return replace(
            file,
            verdict=verdict(faults, self.budget),
            shortfalls=faults,
            runtime=found.speed.runtime,
            generation=found,
        )


def _collect() -> None:
    """A graph is a cycle, which holds its weights until it is collected."""
    gc.collect()
    return_freed_memory()


def _described(path: Path, plan: Plan, size: int) -> FileReport:
    assert plan.target
    kernels = {node: plan.choice(node).kernel for node in plan.model.graph}
    narrow = [
        WideLayer(module_of(n) or name_of(n), op_of(n), k.name)
        for n, k in kernels.items()
        if k.weights and k.weights.bits < 8
    ]
    return FileReport(
        path.name,
        plan.target.name,
        size=size,
        sha256=digest_files([path / "model.onnx" if path.is_dir() else path]),
        not_int8=tuple(narrow),
        advice="Allow a larger --max-flash, or calibrate on more text with --effort thorough.",
    )
