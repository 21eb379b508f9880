"""Profile files on the device that `--on` names."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.progress import track
from edge8.exporters.runtimes.open import check_model_file, open_file
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.targets.catalogue import GENERAL
from edge8.reports.profiling.device import Device, ThisMachine
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.results import Profile
from edge8.reports.profiling.timing import item_with_inputs

LONGEST_SECONDS, MOST_THREADS = 3600, 1024


def find_device(
    on: str | None, python: str | None = None, benchmark_model: Path | None = None
) -> Device:
    """Reads the address, and connects to nothing. None is this machine."""
    scheme = None if on is None else on.partition("://")[0]
    if scheme not in (None, "ssh", "adb"):
        raise Edge8Error(f"{on!r} is not a device. Write ssh://HOST, adb or adb://SERIAL.")
    if python and scheme != "ssh":
        raise Edge8Error("--python names a board's interpreter. Add --on ssh://HOST, or drop it.")
    if benchmark_model and scheme != "adb":
        raise Edge8Error("--benchmark-model is for Android. Add --on adb, or drop it.")
    if on is None:
        return ThisMachine()
    if scheme == "ssh":
        from edge8.reports.profiling.ssh import SshDevice

        return SshDevice(on, python)
    from edge8.reports.profiling.adb import AdbDevice

    return AdbDevice(on, benchmark_model)


def profile_files(
    paths: Sequence[Path],
    device: Device,
    settings: Settings | None = None,
    feed: Feed | None = None,
) -> Profile:
    """Ratios are to the first file. `feed` is one batch for the source model; without, noise."""
    settings = settings or Settings()
    _check(paths, device, settings)
    with tempfile.TemporaryDirectory(prefix="edge8-") as folder:
        items = [_item(path, feed, Path(folder, f"{i}.npz")) for i, path in enumerate(paths)]
        (profile,) = (device.profile(items, settings) for _ in track([None], "Profiling", 1))
    for name, suffix in ((settings.provider, ".onnx"), (settings.delegate, ".tflite")):
        files = [file for file in profile.files if file.file.lower().endswith(suffix)]
        if name and all(file.refused for file in files):
            raise Edge8Error(
                f"{name} took no op of {', '.join(file.file for file in files)}, so the times "
                "would be the CPU's. Check that the accelerator and its driver are there, and "
                "that the file is made for it."
            )
    return profile


def _item(path: Path, feed: Feed | None, inputs: Path) -> Item:
    if feed is None:
        return Item(str(path), str(path))
    # Only the boundary is wanted here, so no NPU's toolchain need open the file.
    return item_with_inputs(open_file(path, target=GENERAL[path.suffix.lower()].name), feed, inputs)


def _check(paths: Sequence[Path], device: Device, settings: Settings) -> None:
    if not paths:
        raise Edge8Error("there is no file to profile. Give an .onnx or .tflite file.")
    for path in paths:
        check_model_file(path)
        if path.suffix.lower() not in device.suffixes:
            kinds = " and ".join(device.suffixes)
            raise Edge8Error(f"{path}: {device.address} runs only {kinds} files. Leave it out.")
    suffixes = {path.suffix.lower() for path in paths}
    if settings.provider and ".onnx" not in suffixes:
        raise Edge8Error("--provider is for .onnx files. For a .tflite file, use --delegate LIB.")
    if settings.delegate and ".tflite" not in suffixes:
        raise Edge8Error("--delegate is for .tflite files. For an .onnx file, use --provider NAME.")
    if settings.options and bool(settings.provider) == bool(settings.delegate):
        raise Edge8Error("--option goes to a provider or to a delegate. Give exactly one of them.")
    limits = {
        "--threads": (settings.threads, MOST_THREADS),
        "--seconds": (settings.seconds, LONGEST_SECONDS),
    }
    for flag, (value, most) in limits.items():
        if not 0 < value <= most:
            raise Edge8Error(f"{flag} is {value}. Give a number above 0, and at most {most}.")
    if settings.dynamic_size is not None and settings.dynamic_size < 1:
        raise Edge8Error(f"--dynamic-size is {settings.dynamic_size}. Give 1 or more.")
