"""Profile .tflite files on an Android device, by driving LiteRT's `benchmark_model` over adb."""

import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.session import KernelTime, Settings, made_up_inputs
from edge8.exporters.tflite.reader import TfliteFile
from edge8.reports.profiling.benchmark_log import BenchmarkLog
from edge8.reports.profiling.device import Device
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.machine import Machine, ran_on
from edge8.reports.profiling.results import FileProfile, Profile
from edge8.reports.profiling.rounds import in_rounds
from edge8.reports.profiling.script import last_words
from edge8.reports.profiling.timing import Latency, latencies

ADDRESS = re.compile(r"adb(?:://(?P<serial>[\w\[][\w.:\[\]%-]*)?)?", re.ASCII)
SCRATCH = "/data/local/tmp"
INSTALLED_TOOL = f"{SCRATCH}/benchmark_model"
FEWEST_ROUNDS = 20
# benchmark_model prints no p90 or p99 and takes one file, so each call times a single warm run.
ONE_RUN = ("--warmup_runs=3", "--warmup_min_secs=0.1", "--num_runs=1", "--min_secs=0")
OP_PROFILE = ("--enable_op_profiling=true", "--num_runs=10", "--min_secs=0")
DESCRIBE = (
    "getprop ro.product.model; getprop ro.soc.model; getprop ro.build.version.release; "
    "getprop ro.product.cpu.abi; nproc"
)


class AdbDevice(Device):
    """`benchmark_model` is a binary on this machine; without it, the device's own is used."""

    suffixes = (".tflite",)

    def __init__(self, address: str, benchmark_model: Path | None = None) -> None:
        parts = ADDRESS.fullmatch(address)
        if not parts:
            raise Edge8Error(f"{address!r} is not an adb address. Write adb or adb://SERIAL.")
        adb = shutil.which("adb")
        if not adb:
            raise Edge8Error("there is no adb command here. Install Android's platform tools.")
        if benchmark_model and not benchmark_model.is_file():
            raise Edge8Error(f"{benchmark_model}: there is no such file. Check --benchmark-model.")
        self.address, self._tool = address, benchmark_model
        self._adb = [adb, "-s", parts["serial"]] if parts["serial"] else [adb]

    def check(self) -> None:
        found = self._call("shell", f"if [ -x {INSTALLED_TOOL} ]; then echo found; fi")
        if not self._tool and "found" not in found:
            raise Edge8Error(
                f"{self.address} has no {INSTALLED_TOOL}. Download LiteRT's benchmark_model for "
                "the device's processor, and give it with --benchmark-model FILE."
            )

    def profile(self, items: list[Item], settings: Settings) -> Profile:
        if settings.dynamic_size:
            raise Edge8Error("over adb a file runs at its stored shapes. Drop --dynamic-size.")
        if odd := [text for pair in settings.options.items() for text in pair if {*":;"} & {*text}]:
            raise Edge8Error(
                f"benchmark_model would drop the option with {odd[0]!r}, as it splits options at "
                "colons and semicolons. Write it without them."
            )
        self.check()
        folder = f"{SCRATCH}/edge8-{secrets.token_hex(8)}"
        try:
            commands = self._install(items, settings, folder)
            pairs = list(zip(items, commands, strict=True))
            measures = [partial(self._one_run, *pair) for pair in pairs]
            times = latencies(in_rounds(measures, settings.seconds, FEWEST_ROUNDS))
            files = [
                self._file_profile(*pair, latency, settings.delegate)
                for pair, latency in zip(pairs, times, strict=True)
            ]
        finally:
            with suppress(Edge8Error):  # an unplugged device has raised already
                self._call("shell", f"rm -rf {folder}")
        return Profile(self.address, self._machine(), settings.threads, files)

    def _install(self, items: list[Item], settings: Settings, folder: str) -> list[list[str]]:
        """Push the files under names of our own, and give the command that runs each."""
        self._call("shell", f"mkdir {folder}")
        tool = INSTALLED_TOOL
        if self._tool:
            tool = f"{folder}/benchmark_model"
            self._call("push", str(self._tool.absolute()), tool)
            self._call("shell", f"chmod 700 {tool}")
        flags = [f"--num_threads={settings.threads}"]
        if settings.delegate:
            flags.append(f"--external_delegate_path={settings.delegate}")
        if options := ";".join(f"{key}:{value}" for key, value in settings.options.items()):
            flags.append(f"--external_delegate_options={options}")
        # Beside a delegate XNNPACK stays off, so that the op profile shows what is on the CPU.
        flags.append(f"--use_xnnpack={'false' if settings.delegate else 'true'}")
        return [[tool, *self._push(item, f"{folder}/{i}"), *flags] for i, item in enumerate(items)]

    def _push(self, item: Item, stem: str) -> list[str]:
        """Left to itself, benchmark_model would make up indices that lie outside their tables."""
        self._call("push", str(Path(item.path).absolute()), f"{stem}.tflite")
        with blamed_on(item.label, "it cannot be read"):
            specs = [slot.stored for slot in TfliteFile(Path(item.path).read_bytes()).inputs]
        shapes = [[n if isinstance(n, int) else 1 for n in spec.shape] for spec in specs]
        inputs = [(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True)]
        arrays = np.load(item.inputs).values() if item.inputs else made_up_inputs(inputs)
        # It takes inputs by position, and splits their names at commas and colons.
        named = {f"input{i}": array for i, array in enumerate(arrays)}
        with tempfile.TemporaryDirectory(prefix="edge8-") as scratch:
            for name, array in named.items():
                array.tofile(path := Path(scratch, name))
                self._call("push", str(path), f"{stem}.{name}")
        sizes = (",".join(map(str, array.shape or [1])) for array in named.values())
        return [
            f"--graph={stem}.tflite",
            f"--input_layer={','.join(named)}",
            f"--input_layer_shape={':'.join(sizes)}",
            f"--input_layer_value_files={','.join(f'{name}:{stem}.{name}' for name in named)}",
        ]

    def _benchmark(self, item: Item, command: list[str], flags: tuple[str, ...]) -> BenchmarkLog:
        with blamed_on(item.label, "benchmark_model's output cannot be read"):
            # Old devices pass on no status, so the output alone tells of a failure.
            shell = f"{shlex.join([*command, *flags])} 2>&1; true"
            return BenchmarkLog.parse(self._call("shell", shell))

    def _one_run(self, item: Item, command: list[str]) -> float:
        return max(self._benchmark(item, command, ONE_RUN).mean_ms, 1e-3)  # it counts whole µs

    def _file_profile(
        self, item: Item, command: list[str], latency: Latency, delegate: str | None
    ) -> FileProfile:
        with blamed_on(item.label, "it cannot be read"):
            file = TfliteFile(Path(item.path).read_bytes())
            placed, specs = file.placement(), [slot.stored for slot in file.inputs]
        start = self._benchmark(item, command, ONE_RUN)
        rows = self._benchmark(item, command, OP_PROFILE).rows
        if not rows:
            raise Edge8Error(
                f"{item.label}: benchmark_model printed no op profile, so where the file ran is "
                "unknown. Use an official build of it."
            )
        ops, on_cpu = [], set()
        for row in rows:
            if row.node is not None and row.node < len(placed) and placed[row.node].op == row.op:
                on_cpu.add(row.node)
                ops.append(KernelTime(placed[row.node].name, row.op, row.ms, False))
            else:
                ops.append(KernelTime("", row.op, row.ms, True))
        taken = any(op.delegated for op in ops)
        left = len(on_cpu) if taken else len(placed)
        return FileProfile(
            file=item.label,
            runtime="LiteRT benchmark_model",
            ran_on=ran_on(PurePosixPath(delegate).name if delegate else None, taken, left),
            input_shapes=[[n if isinstance(n, int) else 1 for n in spec.shape] for spec in specs],
            load_ms=start.load_ms,
            first_run_ms=start.first_run_ms,
            latency=latency,
            peak_memory_mb=start.memory_mb,
            placement=[
                replace(op, delegated=taken and i not in on_cpu) for i, op in enumerate(placed)
            ],
            ops=ops,
            notes=["Each timed run is in a process of its own."],
        )

    def _machine(self) -> Machine:
        lines = self._call("shell", f"{DESCRIBE}; true").splitlines()
        model, chip, release, abi, cores = (line.strip() for line in [*lines, *[""] * 5][:5])
        processor = f"{model} ({chip})" if chip else model
        return Machine(
            processor, int(cores) if cores.isdigit() else None, f"Android {release} {abi}"
        )

    def _call(self, *arguments: str) -> str:
        command = [*self._adb, *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise Edge8Error(
                f"{self.address}: adb failed ({last_words(done)}). Check `adb devices`, and "
                "choose among several with adb://SERIAL."
            )
        return done.stdout.decode(errors="replace")
