"""Profile files on a board, through the system's ssh with its config and host-key checking."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.session import Settings
from edge8.reports.profiling.bundle import script_archive
from edge8.reports.profiling.device import ScriptedDevice
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.script import answer_of, job_json, last_words

# ssh may put the user and the host into a ProxyCommand, so they hold nothing that a shell reads.
ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[\da-fA-F:]+(?:%\w+)?)\])"
    r"(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)
SSH_FAILED, NOT_FOUND = 255, 127
READY = "import sys, numpy; sys.exit(sys.version_info < (3, 9) and sys.version)"


class SshDevice(ScriptedDevice):
    """`python` is the board's interpreter: a command, or a path from the root or from home."""

    def __init__(self, address: str, python: str | None = None) -> None:
        parts = ADDRESS.fullmatch(address)
        if not parts:
            raise Edge8Error(f"{address!r} is not an ssh address. Write ssh://[USER@]HOST[:PORT].")
        ssh = shutil.which("ssh")
        if not ssh:
            raise Edge8Error("there is no ssh command on this machine. Install OpenSSH's client.")
        self.address, self._python = address, re.sub("^~/", "./", python or "python3")
        user = ["-l", parts["user"]] if parts["user"] else []
        port = ["-p", parts["port"]] if parts["port"] else []
        self._ssh = [ssh, "-T", *user, *port, "--", parts["host"] or parts["ipv6"]]

    def check(self) -> None:
        done = subprocess.run(self._command(READY), stdin=subprocess.DEVNULL, capture_output=True)
        self._raise_if_unreached(done)
        if done.returncode:
            raise Edge8Error(
                f"{self.address}: {self._python} must be Python 3.9 or later, with numpy "
                f"({last_words(done)}). Install that, or name another with --python."
            )

    def ask(self, task: str, items: list[Item], settings: Settings) -> Any:
        with tempfile.TemporaryDirectory(prefix="edge8-") as folder:
            done = self._exchange(task, _parcel(items, settings, Path(folder)))
        self._raise_if_unreached(done)
        with blamed_on(self.address, "its answer cannot be read"):
            return answer_of(done, "the script")

    def _command(self, code: str) -> list[str]:
        return [*self._ssh, shlex.join([self._python, "-c", code])]

    def _exchange(self, task: str, parcel: dict[str, Path]) -> subprocess.CompletedProcess[bytes]:
        receiver = (files(__package__) / "ssh_receiver.py").read_bytes()
        command = self._command(f"import sys; exec(sys.stdin.buffer.read({len(receiver)}))")
        sizes = {name: path.stat().st_size for name, path in parcel.items()}
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=err)
            assert ssh.stdin
            try:
                with suppress(BrokenPipeError):  # ssh's own message says why
                    ssh.stdin.write(receiver + json.dumps([task, sizes]).encode() + b"\n")
                    for path in parcel.values():
                        with path.open("rb") as file:
                            shutil.copyfileobj(file, ssh.stdin)
                    ssh.stdin.flush()
                status = ssh.wait()
            finally:
                ssh.terminate()  # the receiver cleans up when the connection ends
                with suppress(BrokenPipeError):
                    ssh.stdin.close()
                ssh.wait()
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(command, status, out.read(), err.read())

    def _raise_if_unreached(self, done: subprocess.CompletedProcess[bytes]) -> None:
        if done.returncode == SSH_FAILED:
            raise Edge8Error(
                f"{self.address}: ssh failed ({last_words(done)}). "
                f"Check that `ssh {self.address}` logs in."
            )
        if done.returncode == NOT_FOUND:
            raise Edge8Error(
                f"{self.address} has no {self._python}. Name its Python with --python PATH."
            )


def _parcel(items: list[Item], settings: Settings, folder: Path) -> dict[str, Path]:
    """What to send, by its name on the board. The models' own names are only labels there."""
    parcel = {name: folder / name for name in ("script.pyz", "job.json")}
    sent, places = [], {item.path: index for index, item in enumerate(items)}
    for index, item in enumerate(items):
        path, place = Path(item.path), places[item.path]
        model, inputs = f"{place}/edge8-model{path.suffix}", item.inputs and f"{index}.npz"
        parcel |= {f"{place}/{name}": path.parent / name for name in _weight_files(path)}
        parcel[model] = path
        if item.inputs and inputs:
            parcel[inputs] = Path(item.inputs)
        sent.append(Item(item.label, model, inputs))
    parcel["script.pyz"].write_bytes(script_archive())
    parcel["job.json"].write_bytes(job_json(sent, settings))
    return parcel


def _weight_files(path: Path) -> set[str]:
    """The external data of an .onnx file. A file must not make us send anything from elsewhere."""
    if path.suffix.lower() != ".onnx":
        return set()
    import onnx
    from onnx.external_data_helper import _get_all_tensors

    with blamed_on(path, "it is not an ONNX file"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        entries = (entry for tensor in _get_all_tensors(model) for entry in tensor.external_data)
        names = {entry.value for entry in entries if entry.key == "location"}
        # A download cache links a model and its weights into one folder elsewhere.
        homes = (path.parent.resolve(), path.resolve().parent)
        for name in names:
            weights, parts = (path.parent / name).resolve(), PurePosixPath(name)
            inside = not parts.is_absolute() and ".." not in parts.parts
            if not (inside and weights.is_file() and any(map(weights.is_relative_to, homes))):
                raise Edge8Error(f"its weights {name!r} are not in its folder. Put them there.")
    return names
