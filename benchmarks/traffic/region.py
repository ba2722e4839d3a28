"""A simulated region of 75,000 links and 3,000 zones, with a demand between every pair.

`python -m benchmarks.traffic.region FEATURES ROUTES` loads it once, and prints the seconds.
"""

import json
import sys
import time

import numpy as np

import ulterior as ul

WEIGHTS = {
    "links": {"length_km": -20.0, "road=main": 0.3},
    "turns": {"length_km": -20.0, "u_turn": -5.0, "left_turn": -1.0},
}


def region(size: int = 165, n_zones: int = 3000) -> tuple[ul.routes.Network, ul.routes.Demand]:
    city, rng = ul.routes.generate_city(size, seed=0), np.random.default_rng(0)
    zones = rng.choice(city.labels("node").values, n_zones, replace=False)
    pairs = np.repeat(zones, n_zones), np.tile(zones, n_zones)
    return city, ul.routes.Demand(("node", "node"), *pairs, rng.exponential(0.05, n_zones**2))


def imbalance(network: ul.routes.Network, demand: ul.routes.Demand, flows: np.ndarray) -> float:
    """Return the most flow that any node gains or loses, as a share of the demand."""
    labels = network.labels("node").values
    tails, heads, n = labels[network.tails], labels[network.heads], labels.max() + 1
    into = np.bincount(heads, flows, n) + np.bincount(demand.origins, demand.demands, n)
    out = np.bincount(tails, flows, n) + np.bincount(demand.destinations, demand.demands, n)
    return float(np.abs(into - out).max() / demand.demands.sum())


if __name__ == "__main__":
    asked = {"weights": WEIGHTS[sys.argv[1]], "routes": sys.argv[2]}
    network, demand = region()
    started = time.perf_counter()
    flows = ul.routes.assign(network, demand, **asked).links["flow"]
    seconds = time.perf_counter() - started
    assert imbalance(network, demand, flows) < 1e-10
    print(json.dumps(seconds))
