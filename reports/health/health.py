"""The result of an inspection, and its forms: terminal and JSON."""

import json
from dataclasses import asdict, dataclass

from edge8.reports.health import text
from edge8.reports.health.record import LayerHealth, Symptom
from edge8.reports.render.terminal import counted, printable

FORMAT, VERSION = "edge8 inspection", 1


@dataclass(frozen=True, repr=False)
class Health:
    """`int8_sqnr` estimates the output's SQNR in dB, with every layer in plain int8."""

    model: str
    samples: int
    int8_sqnr: float | None
    layers: tuple[LayerHealth, ...]
    findings: tuple[Symptom, ...]

    @property
    def alarms(self) -> tuple[Symptom, ...]:
        return tuple(finding for finding in self.findings if finding.alarm)

    @property
    def ok(self) -> bool:
        return not self.alarms

    def __getitem__(self, name: str) -> LayerHealth:
        return {layer.name: layer for layer in self.layers}[name]

    def __str__(self) -> str:
        alarms = counted(len(self.alarms), "alarm") if self.alarms else "no alarm"
        scope = f"{counted(len(self.layers), 'layer')}, on {counted(self.samples, 'sample')}"
        lines = [printable(f"{self.model}: {alarms} in {scope}."), ""]
        lines += text.table(self.layers, self.findings)
        if self.int8_sqnr is not None:
            lines.append(f"\nEstimated output SQNR in plain int8: {self.int8_sqnr:.0f} dB.")
        return "\n".join([*lines, *text.remarks(self.findings)])

    __repr__ = __str__

    def to_json(self) -> str:
        record = {"format": FORMAT, "version": VERSION, "ok": self.ok, **asdict(self)}
        return json.dumps(record, indent=1, allow_nan=False) + "\n"
