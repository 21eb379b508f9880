"""One virtual environment for each file in `requirements/`, so that no tool constrains another."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
# litert-torch has no build for our own Python.
PYTHONS = {"litert-torch": "python3.11"}


def variables() -> dict[str, str]:
    """The process environment of every tool: it can import `benchmarks` from any folder."""
    return {**os.environ, "PYTHONPATH": str(REPOSITORY)}


def programs(work: Path, name: str) -> Path:
    """Return the environment's folder of programs, installing it if its requirements are new."""
    folder = work / "environments" / name
    scripts = folder / ("Scripts" if os.name == "nt" else "bin")
    wanted = Path(__file__).parent / "requirements" / f"{name}.txt"
    installed = folder / "requirements.txt"
    if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
        subprocess.run([PYTHONS.get(name, sys.executable), "-m", "venv", folder], check=True)
        install = [str(scripts / "python"), "-m", "pip", "install", "--quiet", "-r", str(wanted)]
        subprocess.run(install, check=True, cwd=REPOSITORY)
        installed.write_bytes(wanted.read_bytes())
    return scripts
