"""A save that is stopped leaves no draft behind, and harms no other process's."""

import signal
import subprocess
import sys

import pytest

import ulterior as ul
from ulterior.core.files import replacing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It sends signals.")

SAVING = """
import signal, sys
from ulterior.core.files import replacing
signal.signal(signal.SIGINT, signal.default_int_handler)
with replacing(sys.argv[1]) as draft:
    draft.write_text("new")
    print(flush=True)
    sys.stdin.read()
"""


def saving(path):
    """Return a process that is within its save, and finishes once its input is closed."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", SAVING, path], **pipes)
    process.stdout.readline()
    return process


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_an_interrupted_save_leaves_no_draft(tmp_path):
    (tmp_path / "file").write_text("old")
    with saving(tmp_path / "file") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert contents(tmp_path) == {"file": "old"}


def test_the_next_save_removes_a_killed_ones_draft_and_no_other(tmp_path):
    with saving(tmp_path / "live") as live:
        with saving(tmp_path / "killed") as killed:
            killed.kill()
        elsewhere = f".draft-00000000-{killed.pid}-00000000"  # Its process cannot be seen.
        (dead,) = (name for name in contents(tmp_path) if f"-{killed.pid}-" in name)
        others = dict.fromkeys([elsewhere, f"{dead} (rescued)"], "")
        for name in others:
            (tmp_path / name).touch()
        with replacing(tmp_path / "live") as draft:
            draft.write_text("mine")
    assert (live.returncode, contents(tmp_path)) == (0, {"live": "new"} | others)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_private_table_stays_private(name, tmp_path):
    (tmp_path / name).touch(0o600)
    ul.io.write_table({"x": [1]}, tmp_path / name)
    assert {each.name: each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {name: 0o600}


@pytest.mark.parametrize("elsewhere", ["another machine of the same name", "another user"])
def test_a_live_draft_stays_though_its_process_cannot_be_seen(elsewhere, tmp_path, monkeypatch):
    (boot := tmp_path / "boot").write_text("another")
    with saving(tmp_path / "live") as live:
        if elsewhere == "another user":
            monkeypatch.setattr("os.getuid", lambda: -1)
        else:
            monkeypatch.setattr("ulterior.core.files._BOOT", boot)
        monkeypatch.setattr("psutil.pid_exists", lambda _: False)
        with replacing(tmp_path / "mine"):
            pass
    assert live.returncode == 0
