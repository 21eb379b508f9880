"""The far end of an ssh profile: receive files, run the script on them, and leave nothing behind.

This source arrives on standard input. After it comes a line of JSON with the task and each file's
name and size, then their bytes. The sender holds the input open until it has its answer, so its
end means that the connection is lost or the user has given up. It suits Python 3.9.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

CHUNK = 2**20


def receive(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            while file.tell() < size:
                chunk = sys.stdin.buffer.read(min(CHUNK, size - file.tell()))
                file.write(chunk or sys.exit("The copy was cut short."))


def run_script(folder: Path, task: str) -> int:
    # It starts in the home folder, so that a delegate's path means what it does at a login.
    script = subprocess.Popen(
        [sys.executable, str(folder / "script.pyz"), task, str(folder / "job.json")],
        stdin=subprocess.DEVNULL,
        env={**os.environ, "TMPDIR": str(folder)},
        start_new_session=True,
    )

    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)

    def stop_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop()

    threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    try:
        return script.wait()
    finally:
        stop()


def main() -> int:
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("Stopped by a signal."))
    task, sizes = json.loads(sys.stdin.buffer.readline())
    with tempfile.TemporaryDirectory(prefix="edge8-") as folder:
        try:
            receive(Path(folder), sizes)
        except OSError as fault:
            sys.exit(f"Cannot copy the files to {folder}: {fault.strerror}. Make room there.")
        return run_script(Path(folder), task)


if __name__ == "__main__":
    sys.exit(main())
