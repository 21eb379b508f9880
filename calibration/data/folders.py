"""The samples in a folder, and the classes that its sub-folders stand for."""

import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error

log = logging.getLogger(__name__)

IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp")
ARRAYS = (".npy", ".npz")
SOUNDS = (".wav", ".flac")
OTHER_IMAGES = (".gif", ".tif", ".tiff", ".heic", ".heif", ".avif", ".ppm", ".pgm")
OTHER_SOUNDS = (".mp3", ".m4a", ".ogg", ".opus", ".aac")
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


@dataclass(frozen=True)
class Listing:
    root: Path
    files: tuple[Path, ...]
    classes: tuple[str, ...] = ()
    labels: Array | None = None

    def name_of(self, index: int) -> str:
        return self.files[index].relative_to(self.root).as_posix()

    @property
    def holds_images(self) -> bool:
        return self.files[0].suffix.lower() in IMAGES

    @property
    def holds_sounds(self) -> bool:
        return self.files[0].suffix.lower() in SOUNDS


def list_folder(root: Path, labels_file: Path | None = None) -> Listing:
    found = [file for file in walk(root) if not (labels_file and _same(file, labels_file))]
    images, arrays, sounds = (
        [f for f in found if f.suffix.lower() in kind] for kind in (IMAGES, ARRAYS, SOUNDS)
    )
    others = Counter(
        f.suffix.lower() for f in found if f.suffix.lower() in OTHER_IMAGES + OTHER_SOUNDS
    )
    passed = ", ".join(f"{count} {suffix}" for suffix, count in others.items())
    if not (images or arrays or sounds):
        raise Edge8Error(
            f"{root} holds no JPEG, PNG, WebP, BMP, WAV, FLAC or .npy files"
            + (f", only {passed}. Convert them to PNG or WAV." if others else ". Check the path.")
        )
    if sounds and len(images + arrays) > 1:
        raise Edge8Error(f"{root} holds sound and other kinds of sample. Keep one kind in it.")
    if images and len(arrays) > 1:
        raise Edge8Error(f"{root} holds both images and arrays. Keep one kind in it.")
    if others:
        log.warning(
            "%s: passed over %s files; convert them to PNG or WAV to use them.", root, passed
        )
    files = tuple(sounds or images or arrays)
    paths = [file.relative_to(root).parts for file in files]
    if len({path[0] for path in paths if path[1:]}) < 2:
        return Listing(root, files)
    if not all(path[1:] for path in paths):
        log.warning("%s: some samples lie outside the sub-folders, so those are not classes.", root)
        return Listing(root, files)
    classes = sorted(part.name for part in root.iterdir() if part.is_dir() and _shown(part.name))
    numbers = {name: number for number, name in enumerate(classes)}
    if all(map(str.isdecimal, classes)) and any(int(name) != n for name, n in numbers.items()):
        log.warning("%s: each sub-folder's name is taken as its class number.", root)
        numbers, classes = {name: int(name) for name in classes}, []
    return Listing(root, files, tuple(classes), np.array([numbers[path[0]] for path in paths]))


def walk(root: Path) -> list[Path]:
    def fail(fault: OSError) -> None:
        raise fault

    files = []
    for folder, inner, names in os.walk(root, onerror=fail, followlinks=True):
        above = {place.resolve() for place in (Path(folder), *Path(folder).parents)}
        inner[:] = [n for n in inner if _shown(n) and Path(folder, n).resolve() not in above]
        files += [Path(folder, name) for name in names if _shown(name)]
    return sorted(files, key=lambda file: file.parts)  # Windows would compare paths without case


def _shown(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FOLDERS


def _same(file: Path, other: Path) -> bool:
    return file.name == other.name and file.resolve() == other.resolve()
