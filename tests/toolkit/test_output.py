import errno
import os
import subprocess
import sys

import pytest

from edge8.exporters.errors import Edge8Error
from edge8.output import check_writable, staged


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.is_file() and p.read_text() for p in folder.rglob("*")
    }


@pytest.fixture
def out(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "b").write_text("old")
    return tmp_path


def test_files_arrive_when_the_block_ends(out):
    with staged(out) as stage:
        (stage / "a").write_text("new")
        (stage / "sub").mkdir()
        (stage / "sub" / "c").write_text("new")
        assert (out / "a").read_text() == "old"
    assert contents(out) == {"a": "new", "b": "old", "sub": False, "sub/c": "new"}


@pytest.mark.parametrize("folder", [".", "new/deeper"])
def test_an_interruption_leaves_nothing_behind(out, folder):
    with pytest.raises(KeyboardInterrupt), staged(out / folder) as stage:
        (stage / "a").write_text("new")
        raise KeyboardInterrupt
    assert contents(out) == {"a": "old", "b": "old"}


def test_a_full_disk_leaves_earlier_results(out, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Edge8Error, match="the disk is full"), staged(out) as stage:
        (stage / "a").write_text("new")
    assert contents(out) == {"a": "old", "b": "old"}


def test_a_kill_leaves_earlier_results_and_its_scratch_goes_later(out):
    script = (
        "import os, sys; from edge8.output import staged\n"
        "with staged(sys.argv[1]) as stage: (stage / 'a').write_text('half'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == 9
    [scratch] = out.glob(".*")
    os.utime(scratch, (0, 0))
    with staged(out):
        pass
    assert contents(out) == {"a": "old", "b": "old"}


def test_no_file_arrives_if_one_would_replace_an_input(out):
    protect = [out / ".." / out.name / "b"]
    with pytest.raises(Edge8Error, match="b is an input"), staged(out, protect) as stage:
        (stage / "a").write_text("new")
        (stage / "b").write_text("new")
    assert contents(out) == {"a": "old", "b": "old"}


def test_the_cheap_check(out):
    check_writable(out / "new" / "deeper", [out / "a"])
    assert contents(out) == {"a": "old", "b": "old"}
    with pytest.raises(Edge8Error, match="is an input"):
        check_writable(out / "a", [out / "a"])
    with pytest.raises(Edge8Error, match="a is a file"):
        check_writable(out / "a" / "below")
