"""How files are written, and what a killed save leaves behind."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from tiny import ROOT

from zimage import files
from zimage.pictures.saving import save_picture

needs_locks = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
STALLED_SAVE = """
import sys
from pathlib import Path
from zimage import files

def chunks():
    yield b"half"
    print(flush=True)
    yield sys.stdin.read().encode()

files.write_atomically(Path(sys.argv[1]), chunks())
"""


def stalled_save(path):
    command = [sys.executable, "-c", STALLED_SAVE, path]
    process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


@needs_locks
def test_a_later_save_clears_a_killed_draft_but_not_a_live_one(tmp_path):
    with stalled_save(tmp_path / "live") as live, stalled_save(tmp_path / "killed") as killed:
        killed.kill()
        killed.wait()
        drafts = list(tmp_path.glob(files.DRAFTS))
        assert len(drafts) == 2
        for draft in drafts:
            os.utime(draft, (0, 0))
        save_picture(Image.new("RGB", (8, 8)), tmp_path / "a.png")
        live.communicate(b" and half")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "live"]
    assert (tmp_path / "live").read_bytes() == b"half and half"


@needs_locks
def test_without_locks_only_old_drafts_are_cleared(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(files.fcntl, "flock", no_locks)
    for name in (".zimage-old.tmp", ".zimage-new.tmp"):
        (tmp_path / name).touch()
    os.utime(tmp_path / ".zimage-old.tmp", (0, 0))
    files.write_atomically(tmp_path / "a", b"a")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".zimage-new.tmp", "a"]


@needs_locks
def test_a_draft_that_is_cleared_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    flock = files.fcntl.flock

    def clear_first(file, operation):
        monkeypatch.undo()
        files.remove_abandoned_drafts(tmp_path)
        flock(file, operation)

    monkeypatch.setattr(files.fcntl, "flock", clear_first)
    files.write_atomically(tmp_path / "a", b"a")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"a"]


def test_a_failed_move_leaves_no_empty_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        files.move_without_replacing(tmp_path / "absent.png", tmp_path / "a.png")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("value", ["", "cache", "./cache"])
def test_a_relative_cache_home_is_ignored(monkeypatch, value):
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert files.cache_folder() == Path.home() / ".cache/zimage"
