"""The routes part of `ulterior demo`: simulated trips in a generated city, fitted from files."""

from pathlib import Path
from typing import TYPE_CHECKING

import ulterior as ul

if TYPE_CHECKING:
    from ulterior.routes import RouteFit

_TRUE_WEIGHTS = {"length_km": -12.0, "road=main": 0.3, "left_turn": -0.8, "u_turn": -3.0}
_BLOCKS_ACROSS, _N_TRIPS, _N_ZONES = 30, 2_000, 12


def demo_routes(folder: Path, seed: int) -> tuple["RouteFit", dict[str, float]]:
    """Write links.csv, nodes.csv, trips.csv and demand.csv; return the fit and true weights."""
    import numpy as np

    generator = np.random.default_rng(seed)
    city = ul.routes.generate_city(_BLOCKS_ACROSS, kept=0.85, seed=generator)
    drivers = ul.routes.RouteModel.of(city, _TRUE_WEIGHTS)
    trips = drivers.sample(*generator.choice(city.links.values, (2, _N_TRIPS)), seed=generator)
    zones = generator.choice(city.labels("node").values, _N_ZONES, replace=False)
    origins, destinations = zones[np.array(np.nonzero(~np.eye(_N_ZONES, dtype=bool)))]
    demands = generator.integers(20, 200, len(origins))
    tables = {
        "links": city.table(),
        "nodes": city.node_table(),
        "trips": {name: trips.table()[name] for name in ("trip_id", "step", "link_id")},
        "demand": {"origin_node": origins, "destination_node": destinations, "demand": demands},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        ul.io.write_table(table, folder / f"{name}.csv")

    network = ul.io.read_network(folder / "links.csv", nodes=folder / "nodes.csv")
    observed = ul.io.read_trips(folder / "trips.csv", network)
    return ul.routes.fit(observed, list(_TRUE_WEIGHTS)), dict(_TRUE_WEIGHTS)
