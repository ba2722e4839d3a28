"""Fits to trips that were seen only here and there, and the analyses that refit them."""

import numpy as np

from benchmarks.shapes.clock import Clock
from benchmarks.shapes.trips import WEIGHTS
from benchmarks.traces.fitting import sightings
from ulterior import analyse, io, routes


def sighted(timed: Clock, size: float) -> None:
    """5,000 links and 500 trips: with half of their links lost, and with a fix every 200 m."""
    network = routes.generate_city(round(39 * size**0.5), kept=0.85, seed=0)
    rng, folder = np.random.default_rng(0), timed.folder
    ends = rng.choice(network.links.values, (2, round(500 * size)))
    trips = routes.RouteModel.of(network, WEIGHTS).sample(*ends, seed=0)
    io.write_table(network.table(), links := folder / "links.csv")
    io.write_table(network.node_table(), nodes := folder / "nodes.csv")
    given = ["--links", links, "--nodes", nodes, "--features", ",".join(WEIGHTS)]
    for option, seen in {
        "--gaps": sightings(trips, rng.random(len(trips.links)) < 0.5),
        "--gps": routes.simulate_traces(trips, 200, seed=0),
    }.items():
        fit = timed.needed(routes.fit, seen, list(WEIGHTS), note=option)
        timed(fit.score, seen, note=option)
        timed(analyse.check, fit, note=option)
        io.write_table(seen.table(), folder / "seen.csv")
        timed.command("routes fit", folder / "seen.csv", option, *given)
