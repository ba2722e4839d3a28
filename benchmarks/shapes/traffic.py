"""Assignment on a simulated city, with a demand between every pair of its zones."""

import numpy as np

import ulterior as ul
from benchmarks.shapes.clock import Clock
from benchmarks.traffic.region import WEIGHTS, region


def assignment(timed: Clock, size: float) -> None:
    city, demand = region(round(50 * size**0.5), round(100 * size**0.5))
    capacity = demand.demands.sum() / 30
    city = city.with_attributes({"capacity": np.full(len(city.links), capacity)})
    given = {"weights": WEIGHTS["links"]}
    model = timed.needed(ul.routes.assign, city, demand, **given).model
    timed(ul.routes.assign, city, demand, **given, congested="length_km", note="congested")
    extras = {"skims": True, "turns": True, "select": city.links.values[:2]}
    for routes in "efficient", "all":
        timed(ul.routes.assign, model, demand, routes=routes, **extras, note=f"extras, {routes}")
    ends = demand.origins[:1], demand.destinations[1:2]
    new = ul.routes.Network.of(*ends, {"length_km": [0.1], "road": ["main"]}, links=[-1])
    timed(ul.analyse.what_if, model, demand=demand, add=new, note="a new link")
    links, pairs, saved = (timed.folder / name for name in ("links.csv", "demand.csv", "model"))
    ul.io.write_table(city.table(), links)
    demand.to_csv(pairs)
    weights = "--weights", "length_km=-20"
    timed.command("routes model", "--links", links, *weights, "--out", saved, needed=True)
    timed.command("routes assign", pairs, "--fit", saved, "--out", timed.folder / "flows.csv")
