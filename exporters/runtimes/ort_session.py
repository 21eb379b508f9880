"""An .onnx file on one of ONNX Runtime's providers. Runs on devices too."""

from __future__ import annotations

import json
import platform
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.placement import PlacedOp, kernel_of
from edge8.exporters.runtimes.quiet import quiet
from edge8.exporters.runtimes.session import KernelTime, Session, Settings, made_up_inputs, repeat

CPU, HEXAGON = "CPUExecutionProvider", "QNNExecutionProvider"
# Left to itself, OpenVINO would choose the CPU.
DEFAULT_OPTIONS = {"OpenVINOExecutionProvider": {"device_type": "NPU"}}


class OrtSession(Session):
    """`model` is a path or a file's bytes. `entries` and `fields` set the session's options."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        entries: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> None:
        self.runtime = f"ONNX Runtime {self.api().__version__}"
        self._model, self._threads, self._entries = model, settings.threads, entries or {}
        self._provider = provider_named(settings.provider or CPU)
        chosen = settings.options if settings.provider else {}
        self._options = {**DEFAULT_OPTIONS.get(self._provider, {}), **chosen}
        if self._provider != CPU:
            listed = ", ".join(f"{key}={value}" for key, value in self._options.items())
            self.accelerator = self._provider + f" [{listed}]" * bool(listed)
        self.ort = self._open(**fields)
        self._arrays: Sequence[Any] = ()

    @staticmethod
    def api() -> Any:
        if not find_spec("onnxruntime"):
            raise Edge8Error("ONNX Runtime is not installed. Run: pip install onnxruntime")
        return import_module("onnxruntime")

    @property
    def inputs(self) -> list[tuple[list[int | None], Any]]:  # type: ignore[override]
        return [
            ([size if isinstance(size, int) else None for size in given.shape], dtype_of(given))
            for given in self.ort.get_inputs()
        ]

    def bind(self, arrays: Sequence[Any]) -> Callable[[], list[Any]]:
        self._arrays = arrays
        return partial(self.ort.run, None, self._feed(arrays))

    def rewind(self) -> None:
        if self.random:
            self.ort = self._open()

    def placement(self) -> list[PlacedOp]:
        return [op for op, _ in self._profile(None)]

    def kernel_times(self, seconds: float) -> list[KernelTime]:
        return [KernelTime(op.name, op.op, ms, op.delegated) for op, ms in self._profile(seconds)]

    def _feed(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return {given.name: arrays[i] for i, given in enumerate(self.ort.get_inputs())}

    def _open(self, **fields: Any) -> Any:
        """Raises where ONNX Runtime would drop a provider that does not start, and use the CPU."""
        options, provider, chosen = self.api().SessionOptions(), self._provider, dict(self._options)
        # Faults arrive as exceptions. Threads that spin on would slow the file that is timed next.
        for key, value in {
            "intra_op_num_threads": self._threads,
            "log_severity_level": 4,
            **fields,
        }.items():
            setattr(options, key, value)
        for key, value in {"session.force_spinning_stop": "1", **self._entries}.items():
            options.add_session_config_entry(key, value)
        with quiet() as chatter:
            providers = [(provider, chosen)]
            if provider == HEXAGON and find_spec("onnxruntime_qnn"):
                _add_qnn_plugin(options, chosen)
                providers = []
            elif provider == HEXAGON and "backend_type" not in chosen:
                library = "QnnHtp.dll" if sys.platform == "win32" else "libQnnHtp.so"
                chosen.setdefault("backend_path", library)
            session = self.api().InferenceSession(
                self._model, options, providers=providers or None, enable_fallback=False
            )
        if provider not in session.get_providers():
            said = " ".join(chatter.text.split()) or "it gave no reason"
            raise Edge8Error(f"{provider} did not start ({said}). Check the accelerator's driver.")
        return session

    def _profile(self, seconds: float | None) -> list[tuple[PlacedOp, float]]:
        """Each node that ran, with its median time, from ONNX Runtime's own profiler."""
        feed = self._feed(self._arrays or made_up_inputs(self.inputs))
        with tempfile.TemporaryDirectory() as folder:
            session = self._open(
                enable_profiling=True, profile_file_prefix=str(Path(folder, "ops"))
            )

            def run() -> None:
                session.run(None, feed)

            runs = len([run()] if seconds is None else repeat(run, seconds))  # type: ignore[func-returns-value]
            events = json.loads(Path(session.end_profiling()).read_bytes())
        times: dict[tuple[PlacedOp, str], list[float]] = {}
        for event in events:
            if event["name"].endswith("_kernel_time"):
                key = (_placed(event), event["args"].get("node_index"))
                times.setdefault(key, []).append(event["dur"] / 1e3)
        # A node in a loop's body runs several times in each run.
        return [(op, statistics.median(ms) * len(ms) / runs) for (op, _), ms in times.items()]


def _placed(event: dict[str, Any]) -> PlacedOp:
    details = event["args"]
    op, delegated = details["op_name"], details["provider"] != CPU
    inputs, outputs = (
        [name for tensor in details.get(side, ()) for name in tensor]
        for side in ("input_type_shape", "output_type_shape")
    )
    # A provider's compiled partition is one node, whose boundary says nothing of its kernels.
    compiled = delegated and op.startswith(details["provider"].replace("ExecutionProvider", ""))
    kernel = "other" if compiled else kernel_of(op, inputs, outputs)
    return PlacedOp(event["name"].removesuffix("_kernel_time"), op, kernel, delegated)


def beside(path: Path) -> dict[str, str]:
    """The entry with which a file that is given as bytes still finds its external data."""
    return {"session.model_external_initializers_file_folder_path": str(path.resolve().parent)}


def provider_named(name: str) -> str:
    available = list(OrtSession.api().get_available_providers())
    if find_spec("onnxruntime_qnn") and HEXAGON not in available:
        available.append(HEXAGON)
    wanted = name.lower().removesuffix("executionprovider") + "executionprovider"
    provider: str | None = next((known for known in available if known.lower() == wanted), None)
    if provider is None:
        remedy = "Install a build of ONNX Runtime that has it."
        if wanted == HEXAGON.lower():
            remedy = "Run: pip install onnxruntime-qnn"
        raise Edge8Error(
            f"ONNX Runtime has no provider {name!r} here, only {', '.join(available)}. {remedy}"
        )
    return provider


def qnn_is_emulated() -> bool:
    """Only Snapdragon processors have a Hexagon NPU; on others, QNN's library emulates one."""
    return platform.machine().lower() not in ("aarch64", "arm64")


def _add_qnn_plugin(options: Any, settings: dict[str, str]) -> None:
    import onnxruntime
    import onnxruntime_qnn

    def devices() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == HEXAGON]

    if not devices():
        onnxruntime.register_execution_provider_library(HEXAGON, onnxruntime_qnn.get_library_path())
    if "backend_type" not in settings:
        settings.setdefault("backend_path", onnxruntime_qnn.get_qnn_htp_path())
    options.add_provider_for_devices(devices(), settings)


def dtype_of(argument: Any) -> np.dtype[Any]:
    """The type of a session's input or output."""
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype({"float": "float32", "double": "float64"}.get(name, name))
    except TypeError:
        raise Edge8Error(
            f"{argument.name!r} is a {argument.type}, and only numeric tensors are supported at "
            "the boundary. Export the model with tensors in and out."
        ) from None
