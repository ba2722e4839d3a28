"""Every job that takes a raw panel."""

import ulterior as ul
from benchmarks.panels import workloads
from benchmarks.shapes.clock import Clock


def fleet(timed: Clock, size: float) -> None:
    table, model, saved = (timed.folder / name for name in ("fleet.csv", "fleet.toml", "fit"))
    ul.io.write_table(workloads.fleet(int(2000 * size), 50, (50, 10, int(20 * size))), table)
    model.write_text(workloads.model_file(50))
    fit = timed.needed(ul.fit_panel, table, model)
    timed(ul.panels.predict, fit, table)
    timed(ul.io.read_like, fit, table)
    timed(ul.analyse.what_if, fit, change="price * 1.1")
    timed.command("fit", table, "--model", model, "--out", saved, needed=True)
    timed.command("predict", saved, table, "--out", timed.folder / "chances.csv")
