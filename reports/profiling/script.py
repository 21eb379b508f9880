"""Takes every measurement of a profile, on this machine or on a board.

`python script.pyz TASK JOB.json` prints one line of JSON. It needs Python 3.9, numpy and the
files' runtime. Each file is loaded in a fresh process first, so that its load time and peak
memory are its own, and so that a runtime's crash becomes a message.
"""

from __future__ import annotations

import base64
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.lite_session import LiteSession
from edge8.exporters.runtimes.ort_session import (
    CPU,
    HEXAGON,
    OrtSession,
    provider_named,
    qnn_is_emulated,
)
from edge8.exporters.runtimes.quiet import quiet
from edge8.exporters.runtimes.session import Session, Settings, made_up_inputs, milliseconds
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.machine import peak_memory_mb, ran_on, this_machine
from edge8.reports.profiling.rounds import interleave

MARKER = "edge8-script:"
OP_SHARE = 0.2  # of the time for latency, spent on each file's ops
LOADED_AT_ONCE, PASSES = 16, 4
TIMED_ALONE = "Ops were timed one at a time, without fusion, so their times need not add up."
NOT_INSIDE = "The delegate gives no time per op: only ops that are left on the CPU are listed."


class Loaded:
    """One file, loaded and run once."""

    def __init__(self, item: Item, settings: Settings) -> None:
        self.notes = []
        with blamed_on(item.label, "the runtime cannot load it"):
            kind = OrtSession if item.path.lower().endswith(".onnx") else LiteSession
            kind.api()  # the import is no part of the file's time or memory
            if (
                kind is OrtSession
                and provider_named(settings.provider or CPU) == HEXAGON
                and qnn_is_emulated()
            ):
                raise Edge8Error(
                    "this machine has no Hexagon NPU: QNN would run in Qualcomm's emulator, whose "
                    "time is not latency. Profile on the device, with --on ssh://HOST."
                )
            self.memory_before, start = peak_memory_mb(), time.perf_counter()
            self.session: Session = kind(item.path, settings)
            self.load_ms = 1e3 * (time.perf_counter() - start)
        failure = "the runtime cannot run it"
        if item.inputs:
            with np.load(item.inputs) as stored:
                self.arrays = list(stored.values())
        else:
            specs = self.session.inputs
            self.arrays = made_up_inputs(specs, settings.dynamic_size)
            if not settings.dynamic_size and any(None in shape[1:] for shape, _ in specs):
                shapes = ", ".join(str(list(array.shape)) for array in self.arrays)
                guess = f"Dynamic axes were guessed, giving {shapes}: set them with --dynamic-size."
                self.notes.append(guess)
                failure = f"{guess} With those, {failure}"
        with blamed_on(item.label, failure):
            self.call = self.session.bind(self.arrays)
            self.first_run_ms = milliseconds(self.call)


def cold_start(item: Item, settings: Settings) -> dict[str, Any]:
    loaded = Loaded(item, settings)
    loaded.call()  # ONNX Runtime plans its memory anew for the second run
    before, peak = loaded.memory_before, peak_memory_mb()
    placement = loaded.session.placement()
    left = sum(not op.delegated for op in placement)
    return {
        "file": item.label,
        "runtime": loaded.session.runtime,
        "ran_on": ran_on(loaded.session.accelerator, left < len(placement), left),
        "input_shapes": [list(array.shape) for array in loaded.arrays],
        "load_ms": loaded.load_ms,
        "first_run_ms": loaded.first_run_ms,
        "peak_memory_mb": peak - before if peak and before else None,
        "placement": [asdict(op) for op in placement],
        "notes": loaded.notes,
    }


def profiled_ops(item: Item, settings: Settings) -> list[dict[str, Any]]:
    return [
        asdict(op)
        for op in Loaded(item, settings).session.kernel_times(settings.seconds * OP_SHARE)
    ]


def lone_ops(item: Item, settings: Settings) -> list[dict[str, Any]]:
    session = Loaded(item, settings).session
    assert isinstance(session, LiteSession)
    return [asdict(op) for op in session.lone_times(settings.seconds * OP_SHARE)]


def time_per_op(item: Item, settings: Settings) -> tuple[list[dict[str, Any]], list[str]]:
    """The ops' times by the best means that works here, and notes on them."""
    means: list[tuple[str, list[str]]] = [("profiled_ops", [])]
    if item.path.lower().endswith(".tflite"):
        means.append(("lone_ops", [NOT_INSIDE] * bool(settings.delegate) + [TIMED_ALONE]))
    reason = "the delegate gives none" if settings.delegate else "the runtime gave none"
    for task, notes in means:
        try:
            if ops := apart(task, item, settings):
                return ops, notes
        except Edge8Error as fault:
            reason = str(fault)
    return [], [f"There is no time per op: {reason}"]


def whole_profile(items: list[Item], settings: Settings) -> dict[str, Any]:
    files = [apart("cold_start", item, settings) for item in items]
    rounds = interleave([Loaded(item, settings).call for item in items], settings.seconds)
    machine = this_machine()  # while it is still hot
    for i, file in enumerate(files):
        file["ops"], notes = time_per_op(items[i], settings)
        file["notes"] += notes
    return {
        "machine": asdict(machine),
        "threads": settings.threads,
        "files": files,
        "rounds": rounds,
    }


def outputs(items: list[Item], settings: Settings) -> list[str]:
    """Of one file on each item's inputs, as .npz files in base 64."""
    session, answers = Loaded(items[0], settings).session, []
    for item in items:
        with (
            np.load(str(item.inputs)) as stored,
            blamed_on(item.label, "the runtime cannot run it"),
        ):
            np.savez(archive := io.BytesIO(), *session.bind(list(stored.values()))())
        answers.append(base64.b64encode(archive.getvalue()).decode())
    return answers


def times(items: list[Item], settings: Settings) -> dict[str, Any]:
    """Each file's milliseconds. Few are loaded at once, as a board has little memory.

    Other work can slow a machine for seconds, so each file's best time is from several passes.
    """
    ms, runtimes = np.full(len(items), np.inf), [""] * len(items)
    for start in [*range(0, len(items), LOADED_AT_ONCE)] * PASSES:
        group = slice(start, start + LOADED_AT_ONCE)
        loaded = [Loaded(item, settings) for item in items[group]]
        seconds = settings.seconds * len(loaded) / len(items) / PASSES
        rounds = interleave([x.call for x in loaded], seconds)
        ms[group] = np.min([ms[group], *rounds], axis=0)
        runtimes[group] = [x.session.runtime for x in loaded]
    return {"processor": this_machine().processor, "runtimes": runtimes, "ms": ms.tolist()}


def apart(task: str, item: Item, settings: Settings) -> Any:
    """Do a task in a process of its own."""
    command = [sys.executable, sys.argv[0], task, "-"]
    done = subprocess.run(command, input=job_json([item], settings), capture_output=True)
    return answer_of(done, f"{item.label}: the runtime")


def job_json(items: list[Item], settings: Settings) -> bytes:
    return json.dumps({"items": list(map(asdict, items)), "settings": asdict(settings)}).encode()


def answer_of(done: subprocess.CompletedProcess[bytes], who: str) -> Any:
    """A finished script's result. Login scripts and drivers may have printed around it."""
    for line in done.stdout.decode(errors="replace").splitlines():
        if line.startswith(MARKER):
            answer = json.loads(line.removeprefix(MARKER))
            if "error" in answer:
                raise Edge8Error(answer["error"])
            return answer["result"]
    raise Edge8Error(f"{who} stopped with status {done.returncode} ({last_words(done)}).")


def last_words(done: subprocess.CompletedProcess[bytes]) -> str:
    lines = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
    return " ".join(line.strip() for line in lines[-2:]) or "it said nothing"


def main() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    task, source = sys.argv[1:]
    job = json.loads(sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes())
    items, settings = [Item(**item) for item in job["items"]], Settings(**job["settings"])
    if source != "-":  # a job that was copied here names its files from its own folder
        items = [item.inside(Path(source).parent) for item in items]
    steps: tuple[Callable[[Item, Settings], object], ...]
    steps = (cold_start, profiled_ops, lone_ops, time_per_op)
    answer: dict[str, object]
    try:
        with quiet():
            if whole := {t.__name__: t for t in (whole_profile, outputs, times)}.get(task):
                answer = {"result": whole(items, settings)}
            else:
                answer = {"result": {s.__name__: s for s in steps}[task](items[0], settings)}
    except Edge8Error as fault:
        answer = {"error": str(fault)}
    print(f"\n{MARKER}{json.dumps(answer)}", flush=True)
