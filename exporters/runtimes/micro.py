"""Run a .tflite file on TFLite Micro's own kernels, built for this machine."""

import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes import micro_trial
from edge8.exporters.runtimes.placement import PlacedOp
from edge8.exporters.runtimes.quiet import quiet
from edge8.exporters.runtimes.session import Session
from edge8.exporters.targets.micro import MICRO
from edge8.exporters.tflite.arena import arena_bytes
from edge8.exporters.tflite.reader import TfliteFile


class MicroSession(Session):
    """`arena_bytes` is an arena in which the file is known to load on this 64-bit machine."""

    emulated = True

    def __init__(self, path: Path, file: TfliteFile) -> None:
        from tflite_micro import runtime

        file.check_fits_micro()
        specs = [slot.stored for slot in file.inputs]
        if any(isinstance(size, str) for spec in specs for size in spec.shape):
            raise Edge8Error("TFLite Micro needs fixed shapes. Write the file with them.")
        self.inputs = [([*map(int, spec.shape)], spec.dtype) for spec in specs]
        self.runtime, self.file = f"TFLite Micro {version('tflite-micro')}", file
        self.arena_bytes, self._outputs = _try_apart(path, len(specs)), range(len(file.outputs))
        with quiet():
            self._interpreter = runtime.Interpreter.from_bytes(
                file.content, arena_size=self.arena_bytes
            )

    def device_arena(self, cpu: str | None, armclang: bool = False) -> int:
        """With no core named, it suits each of them, and this machine too."""
        cores = (replace(core, armclang=armclang) for core in MICRO.cores_named(cpu))
        return max(0 if cpu else self.arena_bytes, *(arena_bytes(self.file, c) for c in cores))

    def placement(self) -> list[PlacedOp]:
        return self.file.placement()

    def bind(self, arrays: Sequence[Array]) -> Callable[[], list[Array]]:
        def run() -> list[Array]:
            for position, array in enumerate(arrays):
                self._interpreter.set_input(array, position)
            self._interpreter.invoke()
            return [*map(self._interpreter.get_output, self._outputs)]

        return run


def _try_apart(path: Path, inputs: int) -> int:
    """The arena's size. Micro aborts its process at some files."""
    command = [sys.executable, "-P", micro_trial.__file__, str(path), str(inputs)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if sizes := re.findall(r"^arena (\d+)$", done.stdout, re.MULTILINE):
        return int(sizes[-1])
    lines = filter(None, map(str.strip, done.stderr.splitlines()))
    cause = "; ".join(lines) or f"status {done.returncode}"
    raise Edge8Error(
        f"TFLite Micro cannot run it ({cause}). Rewrite that op, or choose another target."
    )
