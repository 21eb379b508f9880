"""Arrays on disk, read a sample at a time.

Plain reads rather than memory maps, whose touched pages would count as the process's memory.
"""

import array
import math
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error, blamed_on

DAMAGED, AGAIN = "it is truncated, damaged, or not a NumPy file", "Save or copy it again."
MAX_SPOOL_BYTES = 2**35
BLOCK_BYTES = 2**25


class Store:
    """An open file that threads may share. Without a path it is temporary, and has no name."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.file: IO[bytes] = path.open("rb") if path else tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        with self.lock:
            self.file.seek(offset)
            if self.file.readinto(data) < len(data):  # type: ignore[attr-defined]
                raise Edge8Error(f"{self.path} changed while it was being read. Run again.")
        return data.view(dtype).reshape(shape)

    def append(self, values: Array) -> int:
        """Returns where the values begin."""
        with self.lock:
            offset = self.file.seek(0, 2)
            check_spool_size(offset + values.nbytes)
            self.file.write(np.ascontiguousarray(values).data)
        return offset


@dataclass(frozen=True)
class StoredArray:
    store: Store
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def part(self, index: int, lead: int) -> Array:
        """One of the sub-arrays under the first `lead` axes."""
        shape = self.shape[lead:]
        size = math.prod(shape) * self.dtype.itemsize
        return self.store.read(self.offset + index * size, shape, self.dtype)


class Spool:
    """A growing list of records, each a few arrays of any shape, in a temporary file."""

    def __init__(self) -> None:
        self._store = Store()
        self._offsets, self._forms = array.array("q"), array.array("q")
        self._known: dict[tuple[tuple[tuple[int, ...], np.dtype[Any]], ...], int] = {}
        self._listed: list[tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]] = []

    def __len__(self) -> int:
        return len(self._offsets)

    def append(self, record: Sequence[Array]) -> int:
        form = tuple((part.shape, part.dtype) for part in record)
        if self._known.setdefault(form, len(self._listed)) == len(self._listed):
            self._listed.append(form)
        self._offsets.append(min([self._store.append(part) for part in record]))
        self._forms.append(self._known[form])
        return len(self) - 1

    def __getitem__(self, index: int) -> list[Array]:
        offset, record = self._offsets[index], []
        for shape, dtype in self._listed[self._forms[index]]:
            record.append(self._store.read(offset, shape, dtype))
            offset += record[-1].nbytes
        return record


def check_spool_size(size: int) -> None:
    if size > MAX_SPOOL_BYTES:
        raise Edge8Error(
            f"the data would need over {MAX_SPOOL_BYTES >> 30} GB in a temporary file, which is "
            "the limit. Give fewer samples, or set --samples."
        )


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """An .npz file's arrays by name, or an .npy file's one array under the empty name."""
    with blamed_on(path, DAMAGED, AGAIN):
        store = Store(path)
        if path.suffix.lower() == ".npy":
            return {"": _open_array(store, 0, path.stat().st_size)}
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
            if not members:
                raise Edge8Error("it holds no arrays. Save the samples with numpy.savez.")
            check_spool_size(sum(m.file_size for m in members if m.compress_type))
            return {m.filename[:-4]: _open_member(store, archive, m) for m in members}


def _open_member(store: Store, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    if member.compress_type == zipfile.ZIP_STORED:
        store.file.seek(member.header_offset + 26)  # the lengths of the local header's two tails
        start = member.header_offset + 30 + sum(struct.unpack("<HH", store.file.read(4)))
        return _open_array(store, start, member.file_size)
    unpacked = Store()
    with archive.open(member) as packed:
        shutil.copyfileobj(packed, unpacked.file, 2**20)
    return _open_array(unpacked, 0, member.file_size)


def _open_array(store: Store, start: int, size: int) -> StoredArray:
    store.file.seek(start)
    first = npy.read_magic(store.file) == (1, 0)
    header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, by_column, dtype = header(store.file)
    if dtype.hasobject:
        raise Edge8Error(
            "it holds pickled Python objects, which are never loaded. Save arrays of numbers; for "
            "samples of different lengths, use a folder with one .npy file a sample."
        )
    stored = StoredArray(store, store.file.tell(), shape, dtype)
    if (
        min(shape, default=0) < 0
        or stored.offset + math.prod(shape) * dtype.itemsize > start + size
    ):
        raise EOFError
    return _by_row(stored) if by_column and len(shape) > 1 and all(shape) else stored


def _by_row(stored: StoredArray) -> StoredArray:
    """Rewrite a column-major array, in which each sample is strewn over the whole file."""
    count, width, item = stored.shape[0], math.prod(stored.shape[1:]), stored.dtype.itemsize
    check_spool_size(count * width * item)
    result, step = Store(), max(1, BLOCK_BYTES // (width * item))
    for first in range(0, count, step):
        block = np.empty((width, min(step, count - first)), stored.dtype)
        for column, values in enumerate(block):
            offset = stored.offset + (column * count + first) * item
            values[:] = stored.store.read(offset, values.shape, stored.dtype)
        result.append(block.reshape(*stored.shape[:0:-1], -1).T)
    return StoredArray(result, 0, stored.shape, stored.dtype)
