"""Pack the script into one file that Python runs without edge8, and run it on this machine."""

import io
import subprocess
import sys
import tempfile
import zipfile
from importlib.resources import files
from pathlib import Path
from typing import Any

from edge8.exporters.runtimes.session import Settings
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.script import answer_of, job_json

# These import only each other, the standard library, numpy and a runtime, and suit Python 3.9.
MODULES = {
    "edge8": (),
    "edge8.exporters": ("errors",),
    "edge8.exporters.runtimes": (
        "lite_session", "litert_profiler", "one_op", "ort_session", "placement", "quiet", "session",
    ),
    "edge8.reports": (),
    "edge8.reports.profiling": ("item", "machine", "rounds", "script"),
}  # fmt: skip


def script_archive() -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as script:
        script.writestr("__main__.py", "from edge8.reports.profiling.script import main\nmain()\n")
        for package, modules in MODULES.items():
            folder = package.replace(".", "/")
            script.writestr(f"{folder}/__init__.py", "")
            for module in modules:
                source = files(package) / f"{module}.py"
                script.writestr(f"{folder}/{module}.py", source.read_bytes())
    return archive.getvalue()


def run_here(task: str, items: list[Item], settings: Settings) -> Any:
    with tempfile.TemporaryDirectory(prefix="edge8-") as folder:
        script = Path(folder, "script.pyz")
        script.write_bytes(script_archive())
        command = [sys.executable, str(script), task, "-"]
        done = subprocess.run(command, input=job_json(items, settings), capture_output=True)
    return answer_of(done, "The script")
