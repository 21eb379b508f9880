"""LiteRT's per-op profiler, which only its C API reaches. Runs on devices too.

The declarations follow `litert/c/*.h` of LiteRT 2.4. Nothing is freed, and another release may
crash, so the script calls this in a process of its own.
"""

from __future__ import annotations

import ctypes
import os
import statistics
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from edge8.exporters.runtimes.session import repeat

CPU_ACCELERATOR, LOCK_FOR_WRITING = 1, 1
BUILTIN_EVENT, DELEGATE_EVENT = 1 << 1, 1 << 3
KEEP_PAYLOAD = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)


class Event(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("kind", c_int),
        ("start_us", c_uint64),
        ("elapsed_us", c_uint64),
        ("memory", c_size_t * 6),
        ("node", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


def library_path(package: Any) -> Path | None:
    """None if the runtime's package has no C API, or not the one declared here."""
    if tuple(int(part) for part in package.__version__.split(".")[:2]) < (2, 4):
        return None
    return next(Path(package.__path__[0]).glob("libLiteRt.*"), None)


def profile_kernels(
    library: Path, path: str, arrays: Sequence[Any], threads: int, seconds: float
) -> list[tuple[str, int | None, float]]:
    """Each kernel's tag, its node unless it is XNNPACK's, and its median milliseconds."""
    api = ctypes.CDLL(str(library))

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(api, f"LiteRt{name}")(*arguments):
            raise RuntimeError(f"LiteRt{name} gave status {status}")

    def get(name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        result = kind()
        call(name, *arguments, byref(result))
        return result

    environment = get("CreateEnvironment", 0, None)
    model = get("CreateModelFromFile", environment, os.fsencode(path))
    options = get("CreateOptions")
    call("SetOptionsHardwareAccelerators", options, CPU_ACCELERATOR)
    payloads = {
        b"runtime_options_string": b"enable_profiling = true\n",
        # LiteRT 2.4 looks under the first name, and 2.5 under the second.
        **dict.fromkeys((b"cpu_options", b"xnnpack"), b"num_threads = %d\n" % threads),
    }
    for key, payload in payloads.items():
        call("AddOpaqueOptions", options, get("CreateOpaqueOptions", key, payload, KEEP_PAYLOAD))
    compiled = get("CreateCompiledModel", environment, model, options)
    first = c_size_t(0)
    signature = get("GetModelSignature", model, first)

    def buffers(side: str) -> Any:
        count = get(f"GetNumSignature{side}s", signature, kind=c_size_t).value
        handles = (c_void_p * count)()
        for index in map(c_size_t, range(count)):
            tensor = get(f"GetSignature{side}TensorByIndex", signature, index)
            layout = get("GetRankedTensorType", tensor, kind=c_uint64 * 64)  # passed on unread
            needs = get(f"GetCompiledModel{side}BufferRequirements", compiled, first, index)
            handle = get("CreateManagedTensorBufferFromRequirements", environment, layout, needs)
            handles[index.value] = handle
        return handles

    inputs, outputs = buffers("Input"), buffers("Output")
    for position, array in enumerate(arrays):
        buffer, address = c_void_p(inputs[position]), c_void_p()
        if get("GetTensorBufferPackedSize", buffer, kind=c_size_t).value != array.nbytes:
            raise RuntimeError("the input is not of the size that the file declares")
        call("LockTensorBuffer", buffer, byref(address), LOCK_FOR_WRITING)
        ctypes.memmove(address, array.tobytes(), array.nbytes)
        call("UnlockTensorBuffer", buffer)
    profiler = get("CompiledModelGetProfiler", compiled)
    boundary = (c_size_t(len(inputs)), inputs, c_size_t(len(outputs)), outputs)

    def run() -> list[tuple[str, int | None, float]]:
        call("ResetProfiler", profiler)
        call("StartProfiler", profiler)
        call("RunCompiledModel", compiled, first, *boundary)
        call("StopProfiler", profiler)
        count = get("GetNumProfilerEvents", profiler, kind=c_int).value
        return [
            (e.tag.decode(), e.node if e.kind == BUILTIN_EVENT else None, e.elapsed_us / 1e3)
            for e in get("GetProfilerEvents", profiler, count, kind=Event * count)
            if e.kind in (BUILTIN_EVENT, DELEGATE_EVENT) and e.subgraph == 0
        ]

    runs = repeat(run, seconds)
    return [
        (tag, node, statistics.median(kernels[i][2] for kernels in runs))
        for i, (tag, node, _) in enumerate(runs[0])
    ]
