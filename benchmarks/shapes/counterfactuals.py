"""Sweeps, elasticities and curves by step, on a simulated panel and a simulated city."""

import numpy as np
from matplotlib.figure import Figure

import ulterior as ul
from benchmarks.panels import workloads
from benchmarks.shapes.clock import Clock
from ulterior import analyse, report


def responses(timed: Clock, size: float) -> None:
    panel = workloads.fleet(int(2000 * size), 50, (50, 10, int(20 * size)))
    fit, saved = ul.fit_panel(panel, workloads.model(50)), timed.folder / "fit"
    for over in ("step", "observed"):
        timed(analyse.what_if, fit, change="price * 1.1", over=over, note=over)
    curve = timed(analyse.sweep, fit, "x", np.linspace(0.5, 1.5, 5), change="price * x")
    found = timed(analyse.elasticities, fit, "price")
    for plot, result in ((report.plot_curves, curve), (report.plot_elasticities, found)):
        if result is not None:
            timed(plot, result, ax=Figure().add_subplot())
    fit.save(saved)
    timed.command("elasticities", saved, "--to", "price")

    city, rng = ul.routes.generate_city(round(60 * size**0.5), seed=1), np.random.default_rng(0)
    model = ul.routes.RouteModel.of(city, {"length_km": -14, "left_turn": -0.8})
    trips = model.sample(*rng.choice(city.links.values, (2, 1000)), seed=rng)
    fit = ul.routes.fit(trips, "length_km,left_turn")
    timed(analyse.elasticities, fit, "length_km", by_link=city.links.values[:2], note="on trips")
