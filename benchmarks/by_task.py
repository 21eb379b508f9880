"""The figures of published models and of generation. These come from edge8's own measuring."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cases import CONTEXT, STREAM_FLAGS, Case

Figures = dict[str, float]
WINDOWS = 4


def task_figures(case: Case, paths: list[Path]) -> list[Figures | str]:
    """For each file, what it keeps of the float model's results and its speed; or its fault."""
    from edge8 import Report

    with TemporaryDirectory() as out:
        job = case.float_file, *paths, "--data", case.data("validation"), "--out", out
        command = [sys.executable, "-m", "edge8", "compare", *job, *STREAM_FLAGS * case.streams]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        files = Report.load(out).files
    return [
        {"kept": kept.value.value, "ms": file.speed.p50, "speedup": file.speed.speedup.value}
        if file.fidelity and (kept := file.fidelity.kept) and file.speed and file.speed.speedup
        else file.failure or "the task gave no figure"
        for file in files
    ]


def generation_figures(case: Case, paths: list[Path]) -> list[Figures | str]:
    from edge8.calibration.data.stored import Spool
    from edge8.calibration.data.windows import read_windows
    from edge8.exporters.sources.language import LanguageModel
    from edge8.reports.generation import measure_generation

    source, expected = LanguageModel.open(case.float_file), Spool()
    windows = read_windows(case.data("validation"), source.vocabulary, CONTEXT, WINDOWS)
    for window in windows:
        expected.append([source.logits(window)])
    return [
        {
            "kl": found.kl.value,
            "agreement": found.agreement.value,
            "prefill": found.speed.prefill,
            "decode": found.speed.decode,
        }
        for found in (measure_generation(path, windows, expected, {}) for path in paths)
    ]
