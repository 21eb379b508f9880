"""`edge8.profile`: latency, memory and placement of any .onnx or .tflite files."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.generators import is_bundle
from edge8.exporters.runtimes.session import Settings
from edge8.output import PathLike, check_writable, staged
from edge8.reports.profiling.bundles import Throughputs, throughput
from edge8.reports.profiling.devices import find_device, profile_files
from edge8.reports.profiling.results import Profile

FILE_NAME = "profile.json"


def profile(
    files: PathLike | Iterable[PathLike],
    *,
    threads: int = 1,
    seconds: float = 5.0,
    provider: str | None = None,
    delegate: PathLike | None = None,
    options: Mapping[str, str] | None = None,
    dynamic_size: int | None = None,
    on: str | None = None,
    python: str | None = None,
    benchmark_model: PathLike | None = None,
    out: PathLike | None = None,
) -> Profile | Throughputs:
    """Time the files in turn for `seconds`, here or `on` "ssh://HOST" or "adb[://SERIAL]".

    `provider` runs the .onnx files on an accelerator and `delegate` the .tflite ones, with
    `options`. `out` is a folder for profile.json. Printing the result gives a table.
    """
    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    device = find_device(on, python, Path(benchmark_model) if benchmark_model else None)
    if out is not None:
        check_writable(Path(out, FILE_NAME), paths)
    library = os.fspath(delegate) if delegate else None
    settings = Settings(threads, seconds, provider, library, dict(options or {}), dynamic_size)
    result: Profile | Throughputs
    if any(map(is_bundle, paths)):
        if on or provider or delegate or not all(map(is_bundle, paths)):
            raise Edge8Error(
                "language models are timed on this machine's processor, and apart from other files."
            )
        result = Throughputs({str(path): throughput(path, threads) for path in paths}, threads)
    else:
        result = profile_files(paths, device, settings)
    if out is not None:
        with staged(out, protect=paths) as stage:
            (stage / FILE_NAME).write_text(json.dumps(asdict(result), indent=1), "utf-8")
    return result
