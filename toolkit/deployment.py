"""Where the files will run, and their time there."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes import vela
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.ort_session import HEXAGON
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.targets.catalogue import names_where
from edge8.exporters.targets.costs import CostTables
from edge8.exporters.targets.target import Board, Runtime, Target
from edge8.output import PathLike
from edge8.reports.candidate import Written, fitting
from edge8.reports.profiling.device import Device
from edge8.reports.profiling.devices import find_device, profile_files
from edge8.reports.profiling.outputs import CHECKED_SAMPLES, check_outputs
from edge8.reports.profiling.results import Profile
from edge8.trial import Trial

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """Where the files will run.

    `macs` and `memory_mode` describe an Ethos-U, and `cpu` a Cortex-M. `costs` is from
    `edge8.costs`. `on` is "ssh://HOST" or "adb[://SERIAL]", a device to try the files on; the
    rest are as in `edge8.profile`.
    """

    macs: int | None = None
    memory_mode: str | None = None
    on: str | None = None
    python: str | None = None
    benchmark_model: PathLike | None = None
    delegate: PathLike | None = None
    cpu: str | None = None
    costs: CostTables | PathLike | None = None

    def check(self, targets: list[Target]) -> None:
        """The cheap checks, before long work."""
        for target in targets:
            target.require()
        compiled = [target for target in targets if target.npu]
        if not compiled and (self.macs is not None or self.memory_mode):
            raise Edge8Error(
                "--macs and --memory-mode describe an Ethos-U. Add such a --target, or drop them."
            )
        for target in compiled:
            vela.configuration(target, Board(self.macs, self.memory_mode))
        if self.cpu and not [target.cores_named(self.cpu) for target in targets if target.cores]:
            wanted = names_where(lambda target: target.cores)
            raise Edge8Error(f"--cpu describes a Cortex-M. Add --target {wanted}, or drop it.")
        device = self._device()
        if self.delegate and not self.on:
            raise Edge8Error("--delegate names a library on a device. Add --on, or drop it.")
        if self.on:
            reasons = [self._obstacle(target, device) for target in targets]
            if all(reasons):
                raise Edge8Error(f"--on has nothing to time: {reasons[0]}.")
            device.check()

    def with_costs(self, targets: list[Target]) -> list[Target]:
        targets = [target.on_core(self.cpu) for target in targets]
        if self.costs is None:
            return targets
        tables = (
            self.costs if isinstance(self.costs, CostTables) else CostTables.load(Path(self.costs))
        ).tables
        timeable = [target.name for target in targets if not target.wide_bits]
        if missing := [name for name in timeable or [targets[0].name] if name not in tables]:
            raise Edge8Error(
                f"--costs has no table for {missing[0]}, only for {', '.join(tables) or 'none'}. "
                "Give edge8 costs the same --target."
            )
        return [
            replace(t, measured=tables[t.name].rates) if t.name in tables else t for t in targets
        ]

    def tried(self, file: Written, trial: Trial, feed: Feed) -> Written:
        """The file with the device's figures, or with a note on why it has none."""
        if not (self.on and (target := file.target)):
            return file
        if (reason := self._obstacle(target, self._device())) is None:
            try:
                return self._measured(target, file, trial, feed)
            except Edge8Error as fault:
                reason = str(fault).replace(str(file.path), file.path.name).rstrip(".")
        note = f"{file.path.name} was not timed on {self.on}: {reason}."
        log.warning(note)
        return replace(file, notes=(note,))

    def _measured(self, target: Target, file: Written, trial: Trial, feed: Feed) -> Written:
        library = str(self.delegate) if self.delegate and target.suffix == ".tflite" else None
        provider = HEXAGON if target.runtime == Runtime.QNN else None
        settings, reference = Settings(provider=provider, delegate=library), trial.reference
        file = replace(file, device=self._profile(file, reference.path, settings, feed))
        if reference.session.random:
            return file
        runner = open_file(file.path, like=reference)
        samples = fitting(reference, runner, trial.samples, longest=True)
        feeds = [*samples.spread(CHECKED_SAMPLES).batches(1)]
        deployed = file.vela.compiled if file.vela else file.path
        outputs = check_outputs(self._device(), settings, deployed, runner, reference, feeds)
        return replace(file, device_outputs=outputs)

    def _profile(self, file: Written, float_file: Path, settings: Settings, feed: Feed) -> Profile:
        device = self._device()
        if file.vela:
            return profile_files([file.vela.compiled], device, settings)
        if float_file.suffix in device.suffixes and not settings.provider:
            try:
                return profile_files([float_file, file.path], device, settings, feed)
            except Edge8Error:  # many boards have no ONNX Runtime
                log.debug("the float model did not run on %s", self.on, exc_info=True)
        return profile_files([file.path], device, settings, feed)

    def _device(self) -> Device:
        tool = Path(self.benchmark_model) if self.benchmark_model else None
        return find_device(self.on, self.python, tool)

    def _obstacle(self, target: Target, device: Device) -> str | None:
        if target.runtime == Runtime.MICRO:
            return f"{target.name} runs in firmware, which edge8 cannot reach. Time it there"
        if target.npu and not self.delegate:
            return f"{target.name} needs the board's Ethos-U delegate. Give --delegate LIB"
        if target.suffix not in device.suffixes:
            return f"{device.address} runs no {target.suffix} file. Choose another target"
        return None
