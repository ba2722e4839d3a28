"""Nothing is lost when the reader of a command's output leaves, or a disk is full."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ulterior as ul
from ulterior.cli.terminal import deliver

SIMULATE = ["bandit", "simulate", "--means=0.1,0.2", "--horizon=50", "--algorithm=ucb"]


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def run(arguments, folder, **streams):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "ulterior", *arguments]
    streams = {"stderr": subprocess.PIPE} | streams
    return subprocess.run(command, cwd=folder, env=buffered, text=True, **streams)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_costs_no_file_and_prints_no_error(form, closed_pipe, tmp_path):
    done = run([*SIMULATE, *form, "--out=result"], tmp_path, stdout=closed_pipe)
    assert (done.returncode, done.stderr, ul.load(tmp_path / "result").horizon) == (0, "", 50)


def test_help_into_a_closed_pipe_prints_no_error(closed_pipe, tmp_path):
    assert not run(["--help"], tmp_path, stdout=closed_pipe).stderr


def test_a_warning_that_nobody_reads_stops_nothing(closed_pipe, tmp_path):
    (tmp_path / "mdp.csv").write_text("state,action,next_state,probability\na,stay,a,1\n")
    arguments = ["solve", "mdp.csv", "--discount=0.5", "--out=result", "--table=values.csv"]
    assert run(arguments, tmp_path, stdout=closed_pipe, stderr=closed_pipe).returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {"mdp.csv", "result", "values.csv"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_output_to_a_full_disk_is_one_line_and_the_result_is_saved(tmp_path):
    with Path("/dev/full").open("w") as full:
        done = run([*SIMULATE, "--out=result"], tmp_path, stdout=full)
    assert done.stderr == "ulterior: Cannot print the result: No space left on device.\n"
    assert (done.returncode, ul.load(tmp_path / "result").horizon) == (1, 50)


def test_a_result_is_saved_before_it_is_put_into_words(tmp_path, monkeypatch, capsys):
    result = ul.bandits.simulate(ul.UCB(2), [0.1, 0.2], 50, seed=0)
    monkeypatch.setattr(type(result), "summary", lambda _: str((tmp_path / "result").exists()))
    deliver(result, False, tmp_path / "result")
    assert capsys.readouterr().out == "True\n"


def test_a_result_that_cannot_be_saved_is_still_printed(tmp_path, capsys):
    result = ul.bandits.simulate(ul.UCB(2), [0.1, 0.2], 50, seed=0)
    with pytest.raises(ul.InputError, match="Cannot write"):
        deliver(result, False, tmp_path / "gone" / "result")
    assert "Regret" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        "check fit kept",
        "compare fit kept",
        "what-if fit --changes kept",
        "clone kept",
        "evaluate kept",
        "bandit simulate kept",
        "bandit evaluate log.csv --policy kept",
        "fit data --features features.csv --out data/year=1/part.parquet",
        "routes score fit data --out data/year=1/part.parquet",
        "routes fit trips.csv --features constant --links data --out data/link.csv",
    ],
)
def test_no_input_is_overwritten_even_within_a_folder(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = command.split() + ["--out", "kept"] * ("--out" not in command)
    (kept := Path(words[-1])).parent.mkdir(parents=True, exist_ok=True)
    kept.write_text("data")
    assert "would be lost" in cli(*words).err
    assert kept.read_text() == "data"
