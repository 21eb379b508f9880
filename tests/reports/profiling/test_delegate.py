import shutil
import subprocess
from pathlib import Path

import pytest
from runtime_files import int8_tflite

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.session import Settings
from edge8.reports.profiling.devices import find_device, profile_files

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture(scope="module")
def profile_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delegate")
    library, source = folder / "libnpu.so", Path(__file__).with_name("delegate.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    path = int8_tflite(folder / "a.tflite")

    def run(**options):
        settings = Settings(seconds=0.05, delegate=str(library), options=options)
        return profile_files([path], find_device(None), settings).files[0]

    return run


def test_a_delegate_that_takes_everything(profile_with):
    file = profile_with(ops="2")
    assert file.ran_on == "libnpu.so"
    assert [op.delegated for op in file.placement] == [True, True]


def test_ops_that_xnnpack_picks_up_are_not_the_delegates(profile_with):
    file = profile_with(ops="1")
    assert file.ran_on == "libnpu.so and CPU (1 op on the CPU)"
    assert [op.delegated for op in file.placement] == [True, False]
    assert [(op.op, op.delegated) for op in file.ops] == [("TANH", False)]


def test_a_delegate_that_takes_nothing_is_an_error(profile_with):
    with pytest.raises(Edge8Error, match="took no op"):
        profile_with(ops="0")


def test_a_missing_accelerator_is_an_error(profile_with):
    with pytest.raises(Edge8Error, match=r"does not load .*no NPU was found"):
        profile_with()
