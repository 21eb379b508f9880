"""Results appear whole or not at all, and never over an input."""

import glob
import itertools
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edge8.exporters.errors import Edge8Error, shortage

PathLike = str | os.PathLike[str]
log = logging.getLogger(__name__)

STAGE_PREFIX = ".edge8-stage-"
ABANDONED_SECONDS = 24 * 3600


def check_writable(path: PathLike, protect: Iterable[PathLike] = ()) -> None:
    """Refuse, before any long work, a file or folder that is an input or cannot be written."""
    path = Path(path)
    if path.is_file():
        _refuse_input(path, protect)
        nearest = path.parent
    else:
        nearest = next(above for above in (path, *path.absolute().parents) if above.exists())
    if not nearest.is_dir():
        raise Edge8Error(f"cannot write {path}: {nearest} is a file. Choose another --out.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as fault:
        raise _unwritable(path, fault) from fault


@contextmanager
def staged(folder: PathLike, protect: Iterable[PathLike] = ()) -> Iterator[Path]:
    """A scratch folder whose files replace those in `folder` only if the block ends well.

    It lies inside `folder`, so that each file arrives by an atomic rename.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise Edge8Error(f"cannot write into {folder}: it is a file. Give --out a folder.")
    check_writable(folder)
    created = [above for above in (folder, *folder.parents) if not above.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _sweep(folder)
        with tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=folder) as scratch:
            yield Path(scratch)
            _publish(Path(scratch), folder, tuple(protect))
    except BaseException as fault:
        for empty in created:
            with suppress(OSError):
                empty.rmdir()
        if error := shortage(fault, folder):
            raise error from fault
        raise


def set_aside(folder: Path, file: Path, protect: Iterable[PathLike]) -> None:
    """Move an earlier run's file, and all that went with it, to where none takes it for new."""
    stem = glob.escape(file.stem)
    array = "*" + "_".join(re.findall("[a-z0-9]+", file.stem.lower())) + "_model"
    patterns = (
        f"{glob.escape(file.name)}*",
        f"{stem}.plan.*",
        f"vela/{stem}_*",
        f"{array}.[ch]",
        f"{array}_self_test.h",
    )
    inputs = {Path(path).resolve() for path in protect}
    if old := [p for text in patterns for p in folder.glob(text) if p.resolve() not in inputs]:
        places = (folder / f"earlier-{number}" for number in itertools.count(1))
        (place := next(place for place in places if not place.exists())).mkdir()
        for path in old:
            path.replace(place / path.name)
        log.warning("%s was not written again. The earlier one is now in %s.", file.name, place)


def _sweep(folder: Path) -> None:
    """Remove the scratch folders of runs that were killed, but not of those still going."""
    for scratch in folder.glob(f"{STAGE_PREFIX}*"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def _publish(stage: Path, folder: Path, protect: tuple[PathLike, ...]) -> None:
    files = sorted(file for file in stage.rglob("*") if file.is_file())
    moves = {file: folder / file.relative_to(stage) for file in files}
    # Whatever can fail comes before the first rename.
    for file, destination in moves.items():
        if destination.is_dir():
            raise Edge8Error(f"cannot write {destination}: it is a folder. Choose another --out.")
        check_writable(destination, protect)
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    for destination in moves.values():
        destination.parent.mkdir(parents=True, exist_ok=True)
    for file, destination in moves.items():
        file.replace(destination)


def _refuse_input(path: Path, protect: Iterable[PathLike]) -> None:
    if any(Path(source).exists() and path.samefile(source) for source in protect):
        raise Edge8Error(f"{path} is an input, and would be overwritten. Choose another --out.")


def _unwritable(path: Path, fault: OSError) -> Edge8Error:
    return Edge8Error(f"cannot write {path}: {fault.strerror}. Mend that, or change --out.")
