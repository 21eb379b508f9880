"""Faults in the user's input, and how a library's exception becomes one. Runs on devices too."""

from __future__ import annotations

import re
import sysconfig
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# What to do when a runtime says one of these.
REMEDIES = {
    "unresolved custom op": (
        "It is compiled for an accelerator or needs custom kernels: profile it on its device "
        "with --delegate, or give the uncompiled file."
    ),
    "Protobuf parsing failed": "It is not an ONNX file: check that it was copied whole.",
    "model identifier": "It is not a TFLite file: check that it was copied whole.",
    "not a valid Flatbuffer": "It is not a TFLite file: check that it was copied whole.",
    "Didn't find op for builtin opcode": (
        "This runtime is older than the file: upgrade it, or see `edge8 targets` for its target."
    ),
}
LONGEST_CAUSE = 600
NO_MEMORY = re.compile("(?i)bad_alloc|(can.?t|cannot|failed to) allocate memory|out of memory")
NO_ROOM = re.compile("No space left|quota exceeded|File too large|requested and \\d+ written")


class Edge8Error(Exception):
    """A fault that the user can mend. The message names the object, the cause and the remedy."""


@contextmanager
def blamed_on(what: object, failure: str = "", remedy: str = "") -> Iterator[None]:
    """Name `what` in our own errors. With a `failure`, make one of whatever else is raised."""
    try:
        yield
    except Edge8Error as fault:
        if str(fault).startswith(str(what)):
            raise
        raise Edge8Error(f"{what}: {fault}") from fault
    except (PermissionError, MemoryError):
        raise
    except Exception as fault:
        if not failure or shortage(fault):
            raise
        cause = _root_cause(fault)
        remedy = remedy or next((text for sign, text in REMEDIES.items() if sign in cause), "")
        raise Edge8Error(f"{what}: {failure} ({cause}). {remedy}".strip()) from fault


def shortage(fault: BaseException, path: object = None) -> Edge8Error | None:
    """The error to give if a disk or the memory ran out. Each library says so in its own way."""
    if isinstance(fault, Edge8Error):
        return None
    if isinstance(fault, MemoryError) or NO_MEMORY.search(str(fault)):
        return Edge8Error(
            "there is not enough memory. Close other programs, or give smaller inputs, one "
            "--target at a time, or --effort fast."
        )
    if NO_ROOM.search(str(fault)):
        path = getattr(fault, "filename", None) or path or tempfile.gettempdir()
        return Edge8Error(
            f"cannot write {path}: the disk is full, or a quota is reached. Free some space, or "
            "name another disk in --out, or in TMPDIR for temporary files."
        )
    return None


@contextmanager
def naming_shortages(path: object = None) -> Iterator[None]:
    try:
        yield
    except Exception as fault:
        if error := shortage(fault, path):
            raise error from fault
        raise


def _root_cause(fault: BaseException) -> str:
    """The innermost message's first paragraph, and the last line of the user's code behind it."""
    while fault.__cause__:
        fault = fault.__cause__
    words = re.sub(r"\x1b\[[\d;]*m", "", str(fault)).strip().partition("\n\n")[0].split()
    message = " ".join(words)[:LONGEST_CAUSE].rstrip(".") or type(fault).__name__
    libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    for frame, line in reversed(list(traceback.walk_tb(fault.__traceback__))):
        file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "edge8.")
        if not file.startswith(("<", *libraries)) and not package.startswith("edge8."):
            return f"{message}, at {Path(file).name} line {line}"
    return message
