"""Whole fits, with standard errors, from a file and a model."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import ulterior as ul
from benchmarks.harness import ROOT, best_time, real_data, run_cases, run_process, seconds
from benchmarks.irl.peers import against_peer
from benchmarks.panels import workloads

COMMAND = Path(sys.executable).with_name("ulterior")
PANELS = {
    "buses": "rust_bus/panel.csv",
    "careers": "careers/panel.csv",
    "swissmetro": "swissmetro/swissmetro.dat",
    "electricity": "electricity/choices.csv",
}


def timed(data, name):
    model = ROOT / "examples" / "models" / f"{name}.toml"
    return best_time(partial(ul.fit_panel, data / PANELS[name], model))


def published():
    for name in PANELS if (data := real_data()) else ():
        print(f"{name}: {seconds(timed(data, name)[0])}")


def econirl():
    """The peer is handed the bins and the counted transitions; we start from the odometers."""
    if data := real_data():
        against_peer(
            "Rust's buses, from the raw panel", *timed(data, "buses"), "econirl_nfxp", 2, 100
        )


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


run_cases([published, econirl, ten_million])
