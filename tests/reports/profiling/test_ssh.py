"""Against a real sshd on loopback, whose keys, config and temporary folder the tests make."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from runtime_files import float_onnx, images, int8_tflite

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.session import Settings, made_up_inputs
from edge8.reports.profiling.devices import find_device, profile_files

SSHD = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin")
OLD_PYTHON = os.environ.get("EDGE8_TFLITE_RUNTIME_PYTHON")
QUICK = Settings(seconds=0.05)
pytestmark = pytest.mark.skipif(not SSHD, reason="needs OpenSSH's server")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """`board` in ssh's config logs in; `stranger` is the same server, with no known key."""
    folder = tmp_path_factory.mktemp("sshd")
    (folder / "tmp").mkdir()
    for key in ("host", "user"):
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(command, check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUsePAM no\n"
        f"KbdInteractiveAuthentication no\nSetEnv TMPDIR={folder}/tmp\n"
    )
    (folder / "ssh_config").write_text(
        f"Host board\nHostKeyAlias board\nHost *\nHostName 127.0.0.1\nPort {port}\nBatchMode yes\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\nGlobalKnownHostsFile none\n"
    )
    # ssh finds its config by the account, not by $HOME.
    real = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {real} "$@"\n')
    (folder / "ssh").chmod(0o755)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(
            exist_ok=True
        )  # root's sshd wants it, and only its service makes it
    log = folder / "log"
    server = subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log])
    try:
        wait_until(lambda: server.poll() or (log.exists() and "listening" in log.read_text()))
        assert server.poll() is None, log.read_text()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
            yield folder / "tmp"
    finally:
        server.terminate()
        server.wait()


def device(python=sys.executable):
    return find_device("ssh://board", python)


def test_files_of_any_name_are_profiled_and_nothing_is_left(board, tmp_path):
    source = float_onnx(tmp_path / "-it's $HOME; a.onnx")
    onnx.save(onnx.load(source), source, save_as_external_data=True, size_threshold=0)
    paths = [source, int8_tflite(tmp_path / 'é "b"\n.tflite')]
    address = f"ssh://{getpass.getuser()}@board"
    profile = profile_files(paths, find_device(address, sys.executable), QUICK)
    assert profile.device == address
    assert [file.file for file in profile.files] == [str(path) for path in paths]
    assert all(file.latency.p50 > 0 and file.ops for file in profile.files)
    assert not list(board.iterdir())


def test_the_users_sample_is_sent(board, tmp_path):
    profile = profile_files([float_onnx(tmp_path / "a.onnx")], device(), QUICK, images(7))
    assert profile.files[0].input_shapes == [[7, 3, 6, 5]]


def test_a_failure_on_the_board_is_told_and_leaves_nothing(board, tmp_path):
    (tmp_path / "a.tflite").write_bytes(b"not a model")
    with pytest.raises(Edge8Error, match=r"ssh://board: .*a\.tflite: .*not a TFLite file"):
        profile_files([tmp_path / "a.tflite"], device(), QUICK)
    assert not list(board.iterdir())


def test_an_interrupted_profile_leaves_nothing(board, tmp_path):
    code = (
        "import sys; from edge8.profiling import profile; "
        "profile(sys.argv[1], on='ssh://board', python=sys.executable, seconds=600)"
    )
    path = int8_tflite(tmp_path / "a.tflite", "HARD_SWISH", size=(1024, 1024))
    host = subprocess.Popen([sys.executable, "-c", code, path], stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: list(board.glob("*/0/*.tflite")))
    finally:
        host.send_signal(signal.SIGKILL)
        host.wait()
    wait_until(lambda: not list(board.iterdir()))


def test_an_unknown_host_key_is_refused(board, tmp_path):
    with pytest.raises(Edge8Error, match="Host key verification failed"):
        profile_files([float_onnx(tmp_path / "a.onnx")], find_device("ssh://stranger"), QUICK)


def test_the_boards_python_is_checked(board):
    device().check()
    with pytest.raises(Edge8Error, match="has no no such; python"):
        device("no such; python").check()


def test_weights_from_outside_the_models_folder_are_not_sent(board, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "private").write_bytes(bytes(96))
    path = float_onnx(tmp_path / "model" / "a.onnx")
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../private")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(Edge8Error, match="not in its folder"):
        profile_files([path], device(), QUICK)


@pytest.mark.parametrize("address", ["ssh://", "ssh://-v", "ssh://a b", "ssh://-l@a", "ssh://a:x"])
def test_an_address_is_never_an_option_or_shell(address):
    with pytest.raises(Edge8Error, match="not an ssh address"):
        find_device(address)


@pytest.mark.skipif(not OLD_PYTHON, reason="set EDGE8_TFLITE_RUNTIME_PYTHON")
def test_a_board_with_only_tflite_runtime(board, tmp_path):
    path = int8_tflite(tmp_path / "a.tflite", "HARD_SWISH")
    (file,) = profile_files([path], device(OLD_PYTHON), QUICK).files
    assert file.runtime.startswith("tflite-runtime 2.14")
    assert file.placement == open_file(path, target="tflite-runtime").placement()
    assert (
        [op.op for op in file.ops] == [op.op for op in file.placement] == ["CONV_2D", "HARD_SWISH"]
    )


def test_the_board_returns_its_outputs(board, tmp_path):
    runner = open_file(int8_tflite(tmp_path / "a.tflite"))
    inputs = [made_up_inputs(runner.session.inputs)]
    inputs.append([inputs[0][0] // 2])
    found = find_device("ssh://board", sys.executable).outputs(runner.path, inputs, QUICK)
    np.testing.assert_array_equal(found, [runner.session.bind(arrays)() for arrays in inputs])
    assert not np.array_equal(*found)
