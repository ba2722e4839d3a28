"""A save that is stopped leaves no draft behind, and harms no other process's."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ulterior as ul
from ulterior.core.files import replacing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It sends signals.")

SAVING = """
import signal, sys
from ulterior.core.files import replacing
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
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


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_ends_the_process_and_leaves_no_draft(name, tmp_path):
    (tmp_path / "file").write_text("old")
    with saving(tmp_path / "file") as process:
        process.send_signal(signal.Signals[name])
        assert process.wait() == -signal.Signals[name]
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


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_a_programs_handler_is_kept_and_any_thread_may_save(handler, tmp_path):
    def save(name):
        with replacing(tmp_path / name):
            return signal.getsignal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, handler)
    try:
        assert (save("a") == handler) == (handler != signal.SIG_DFL)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(save, "b").result() == handler
    finally:
        signal.signal(signal.SIGTERM, before)
    assert contents(tmp_path) == {"a": "", "b": ""}


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_private_table_stays_private(name, tmp_path):
    (tmp_path / name).touch(0o600)
    ul.io.write_table({"x": [1]}, tmp_path / name)
    assert {each.name: each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {name: 0o600}
