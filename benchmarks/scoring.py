"""Accuracy and latency of any tool's file, on the stock runtimes and with nothing of edge8's."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from benchmarks.cases import Array, Case, Feed

ROUNDS = 21

Call = Callable[[], Array]


def open_onnx(path: Path, threads: int) -> Callable[[Feed], Call]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Idle threads would otherwise spin on the cores that the next file is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: lambda: session.run(None, feed)[0]


def stored(array: Array, port: dict[str, Any]) -> Array:
    """An input in the layout and type in which a TFLite file takes it."""
    if array.shape != tuple(port["shape"]):
        array = np.moveaxis(array, 1, -1)
    scale, zero_point = port["quantization"]
    if scale:
        bounds = np.iinfo(port["dtype"])
        array = (np.rint(array / scale) + zero_point).clip(bounds.min, bounds.max)
    return np.ascontiguousarray(array, port["dtype"])


def open_tflite(path: Path, threads: int) -> Callable[[Feed], Call]:
    interpreter = Interpreter(model_path=str(path), num_threads=threads)
    interpreter.allocate_tensors()
    ports = interpreter.get_signature_runner().get_input_details()
    (output,) = interpreter.get_output_details()
    scale, zero_point = output["quantization"]

    def bind(feed: Feed) -> Call:
        inputs = {}
        for position, (name, array) in enumerate(feed.items()):
            port = ports.get(name) or ports[f"args_{position}"]  # litert-torch drops the names
            inputs[port["index"]] = stored(array, port)

        def call() -> Array:
            for index, array in inputs.items():
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            result: Array = interpreter.get_tensor(output["index"])
            return scale * (result.astype(np.float32) - zero_point) if scale else result

        return call

    return bind


def open_openvino(path: Path, threads: int) -> Callable[[Feed], Call]:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: lambda: request.infer(feed)[0]


OPENERS = {".onnx": open_onnx, ".tflite": open_tflite, ".xml": open_openvino}


def outputs(case: Case, path: Path) -> Array:
    bind = OPENERS[path.suffix](path, 1)
    return np.concatenate([bind(feed)() for feed in case.batches("validation")])


def digest(*paths: Path) -> str:
    combined = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()[:24]


def compare(expected: Array, found: Array, labels: Array | None) -> dict[str, float]:
    if found.shape != expected.shape or not np.isfinite(found).all():
        raise ValueError(f"the output must be finite and of shape {expected.shape}")

    def dot(left: Array, right: Array) -> Any:
        return np.einsum("...i,...i", left, right, dtype=np.float64)

    error, signal = expected - found, dot(expected, expected)
    lengths = np.sqrt(signal * dot(found, found))
    answers = found.argmax(-1)
    figures = {
        "cosine": np.mean(dot(expected, found) / np.maximum(lengths, 1e-30)),
        "agreement": 100 * np.mean(answers == expected.argmax(-1)),
    }
    if noise := dot(error, error).sum():
        figures["sqnr_db"] = 10 * np.log10(signal.sum() / noise)
    if labels is not None:
        figures["top1"] = 100 * np.mean(answers == labels[: len(answers)])
    return {name: float(value) for name, value in figures.items()}


def accuracy(case: Case, path: Path) -> dict[str, float]:
    """Compare a file with the float model, once for each content of the file and of the case."""
    cache = case.work / "scores" / digest(case.float_file, case.folder / "validation.npz")
    cache.mkdir(parents=True, exist_ok=True)
    record, reference = cache / f"{digest(path)}.json", cache / "float.npy"
    if not reference.exists():
        np.save(cache / "unfinished.npy", outputs(case, case.float_file))
        (cache / "unfinished.npy").replace(reference)
    if not record.exists():
        expected, labels = np.load(reference), case.folder / "labels.npy"
        found = outputs(case, path)
        figures = compare(expected, found, np.load(labels) if labels.exists() else None)
        record.write_text(json.dumps(figures), encoding="utf-8")
    return dict(json.loads(record.read_bytes()))


def latencies_ms(case: Case, paths: list[Path], threads: int) -> list[float]:
    """Median times. The files take turns, so that a busy moment slows them all alike."""
    feed = case.batches("validation")[0]
    calls = [OPENERS[path.suffix](path, threads)(feed) for path in paths]

    def timed(call: Call) -> float:
        call()  # brings this file's weights back into the caches
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    seconds = [[timed(call) for call in calls] for _ in range(ROUNDS)]
    return [float(median) for median in 1e3 * np.median(seconds, axis=0)]
