"""Whole fits, with standard errors, from a file and a model."""

import json
import os
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ulterior as ul
from benchmarks.harness import (
    ROOT,
    best_time,
    compare,
    peer_python,
    real_data,
    run_cases,
    run_process,
    seconds,
)
from benchmarks.irl import peers
from benchmarks.panels import workloads

COMMAND = Path(sys.executable).with_name("ulterior")
MODELS = ROOT / "examples" / "models"
PEERS = peers.PEERS | {"xlogit": ("3.12", ["xlogit==0.2.7", "pandas"])}
PANELS = {
    "buses": "rust_bus/panel.csv",
    "careers": "careers/panel.csv",
    "swissmetro": "swissmetro/swissmetro.dat",
    "electricity": "electricity/choices.csv",
}


def timed(data, name):
    return best_time(partial(ul.fit_panel, data / PANELS[name], MODELS / f"{name}.toml"))


def published():
    for name in PANELS if (data := real_data()) else ():
        print(f"{name}: {seconds(timed(data, name)[0])}")


def side_by_side(label, path, model, function, runs, target=None, apart=0.01):
    """Both sides go from the same pandas frame to weights with errors. The best run counts."""
    name, separator = function.partition("_")[0], "\t" if path.suffix == ".dat" else ","
    ours, fit = best_time(partial(ul.fit_panel, pd.read_csv(path, sep=separator), model), runs)
    peer = [peer_python(name, *PEERS[name]), Path(__file__).with_name("peer.py"), function]
    theirs = run_process([*peer, path, separator, runs]).json
    compare(label, ours, name, theirs["warm"], target)
    distance = np.abs((theirs["weights"] - fit.weights) / fit.std_errors).max()
    ratio = np.abs(theirs["errors"] / fit.std_errors - 1).max()
    print(f"  its weights: {distance:.2g} errors from ours; its errors: within {ratio:.2%}")
    assert max(distance, ratio) < apart
    if isinstance(model, Path):
        command = [COMMAND, "fit", path, "--model", model, "--json"]
        ours, theirs = (
            min(run_process(each).seconds for _ in range(min(runs, 3)))
            for each in (command, [*peer, path, separator, 1])
        )
        compare("  a new process, from the file", ours, name, theirs)


def xlogit():
    if data := real_data():
        for name, kind, target in ("electricity", "long", 2), ("swissmetro", "swissmetro", None):
            model = MODELS / f"{name}.toml"
            side_by_side(name, data / PANELS[name], model, f"xlogit_{kind}", 20, target)
        with tempfile.TemporaryDirectory() as folder:
            table, path = pd.read_csv(data / PANELS["electricity"]), Path(folder, "named.csv")
            table.assign(alt="supplier " + table.alt.astype(str)).to_csv(path, index=False)
            model = tomllib.loads((MODELS / "electricity.toml").read_text())
            side_by_side("electricity, with text labels", path, model, "xlogit_long", 20)


def mixed_logit():
    """Six normal weights by person, from a frame. Each side is also set beside 16,384 draws."""
    if not (data := real_data()):
        return
    path, model = data / PANELS["electricity"], MODELS / "electricity.toml"
    table = pd.read_csv(path)

    def fitted(draws):
        return ul.analyse.random_weights(ul.fit_panel(table, model), draws=draws)

    def distance(weights):
        return f"{np.abs((weights - settled.weights) / settled.std_errors).max():.2f} errors"

    settled, (ours, fit) = fitted(16_384), best_time(partial(fitted, 500), 5)
    peer = [peer_python("xlogit", *PEERS["xlogit"]), Path(__file__).with_name("peer.py")]
    os.environ["DRAWS"] = "500"
    theirs = run_process([*peer, "xlogit_mixed", path, ",", 2]).json
    compare("electricity, mixed logit, 500 draws", ours, "xlogit", theirs["warm"], 10)
    print(f"  from those: ours {distance(fit.weights)}; its {distance(theirs['weights'])}")
    ours, fit = best_time(partial(fitted, None), 3)
    print(f"  by default, {fit.draws} draws: {seconds(ours)}, and {distance(fit.weights)}")
    os.environ["DRAWS"] = "5000"
    theirs = run_process([*peer, "xlogit_mixed", path, ",", 1]).json
    print(f"  xlogit with 5,000 draws: {distance(theirs['weights'])}")


def million_choices():
    with tempfile.TemporaryDirectory() as folder:
        ul.io.write_table(workloads.offers(1_000_000), path := Path(folder, "offers.csv"))
        model = MODELS / "electricity.toml"
        side_by_side("A million simulated choices", path, model, "xlogit_long", 1)


def econirl():
    """Each side counts the moves in its own way, so the answers differ a little."""
    if data := real_data():
        model = tomllib.loads((MODELS / "buses.toml").read_text())
        model["where"] += " and group == 4"
        label = "Rust's group 4, from the raw panel"
        side_by_side(label, data / PANELS["buses"], model, "econirl_buses", 2, 100, apart=0.25)


def ten_million():
    with tempfile.TemporaryDirectory() as folder:
        table, model = Path(folder, "fleet.csv"), Path(folder, "fleet.toml")
        ul.io.write_table(workloads.fleet(100_000, 100, (100, 20, 50)), table)
        model.write_text(workloads.model_file(100))
        ul.fit_panel(workloads.fleet(100, 20), workloads.model(10))  # Compiles the kernels.
        run = run_process([COMMAND, "fit", table, "--model", model, "--json"])
    found = json.loads(run.output)
    distances = [
        (found["weights"][n] - w) / found["std_errors"][n] for n, w in workloads.TRUE.items()
    ]
    assert np.abs(distances).max() < 4
    verdict = "met" if run.seconds < 60 and run.peak_gb < 3 else "MISSED"
    print(
        f"10 million rows of CSV, 100,000 states: {seconds(run.seconds)}, {run.peak_gb:.2f} GB "
        f"(target 60 s and 3 GB: {verdict})"
    )


run_cases([published, xlogit, mixed_logit, million_choices, econirl, ten_million])
