"""The machine that a profile is taken on. Runs on devices too."""

from __future__ import annotations

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int | None
    system: str
    governor: str | None = None
    temperature_c: float | None = None


def ran_on(accelerator: str | None, taken: bool, left: int) -> str:
    """Names the accelerator alone only if no op is `left` on the CPU."""
    if accelerator is None:
        return "CPU"
    if not taken:
        return f"CPU ({accelerator} took no op)"
    if left:
        return f"{accelerator} and CPU ({left} {'op' if left == 1 else 'ops'} on the CPU)"
    return accelerator


def this_machine() -> Machine:
    millidegrees = _system_file("/sys/class/thermal/thermal_zone0/temp")
    return Machine(
        processor=processor_name(),
        cores=os.cpu_count(),
        system=f"{platform.system()} {platform.machine()}",
        governor=_system_file("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor") or None,
        temperature_c=int(millidegrees) / 1000 if millidegrees else None,
    )


def processor_name() -> str:
    info = _system_file("/proc/cpuinfo")
    for key in ("Model", "model name", "Hardware"):  # a Raspberry Pi's name is under the first
        if found := re.search(rf"^{key}\s*: (.+)", info, re.MULTILINE):
            return found[1]
    board = _system_file("/proc/device-tree/model").rstrip("\0")
    return board or platform.processor() or platform.machine()


def peak_memory_mb() -> float | None:
    """The most that this process has had resident, or None where the system does not tell."""
    # Linux's getrusage would count the parent's peak too.
    if found := re.search(r"VmHWM:\s*(\d+) kB", _system_file("/proc/self/status")):
        return int(found[1]) * 1024 / 1e6
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return None


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
