"""Reading maps and traces, and drawing traces."""

import geopandas
import numpy as np
from matplotlib.figure import Figure

from benchmarks.shapes.clock import Clock
from ulterior import io, report, routes


def maps(timed: Clock, size: float) -> None:
    """5,000 links as projected lines without nodes, and 500 traces."""
    city = routes.generate_city(round(39 * size**0.5), kept=0.85, seed=0)
    io.write_geojson(city, drawn := timed.folder / "links.geojson")
    geopandas.read_file(drawn).to_crs(32631).to_file(projected := timed.folder / "links.gpkg")
    timed(io.read_network, drawn, note="GeoJSON")
    timed(io.read_network, projected, note="GeoPackage")

    ends = np.random.default_rng(0).choice(city.links.values, (2, round(500 * size)))
    trips = routes.RouteModel.of(city, {"length_km": -14.0, "u_turn": -4.0}).sample(*ends, seed=0)
    fixes = routes.simulate_traces(trips, seed=0).table()
    fixes["time"] = np.datetime64("2026-03-02") + (1000 * fixes["time"]).astype("m8[ms]")
    io.write_table(fixes, table := timed.folder / "traces.csv")
    traces = timed.needed(io.read_traces, table, city)
    timed(report.plot_traces, routes.match(traces), ax=Figure().add_subplot())
