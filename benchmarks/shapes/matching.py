"""Every job that matches GPS traces to a network."""

import numpy as np

from benchmarks.shapes.clock import Clock
from ulterior import io, routes


def matching(timed: Clock, size: float) -> None:
    """5,000 links and 500 traces, with a fix each second."""
    network = routes.generate_city(round(39 * size**0.5), kept=0.85, seed=0)
    truth = routes.RouteModel.of(network, {"length_km": -12.0, "u_turn": -3.0})
    ends = np.random.default_rng(0).choice(network.links.values, (2, round(500 * size)))
    traces = timed.needed(routes.simulate_traces, truth.sample(*ends, seed=0), 10, seed=0)
    timed(timed.needed(routes.match, traces).fixes)
    timed(routes.match, traces, model=truth, note="under a model")

    gps, links, nodes, out = (timed.folder / f"{n}.csv" for n in ("gps", "links", "nodes", "out"))
    for table, path in [(traces.table(), gps), (network.table(), links)]:
        io.write_table(table, path)
    io.write_table(network.node_table(), nodes)
    timed.command("routes match", gps, "--links", links, "--nodes", nodes, "--out", out)
