"""Networks with simulated trips on them."""

import numpy as np
from scipy.sparse import csgraph, csr_array

from ulterior.routes import Ends, Network, RouteModel, Trips, generate_city

LAUSANNE_WEIGHTS = {"length_m": -0.01678, "constant": -0.125899, "u_turn": -6.610671}
CITY_WEIGHTS = {"length_km": -8.0, "constant": -0.4, "u_turn": -3.0}
REAL_FITS = [  # A folder, its network, its trips, and features.
    ("shanghai_taxi", "links.csv", "trips_train.csv", "length_m,constant,u_turn"),
    ("borlange", "turns.csv", "trips.csv", "travel_time,left_turn,link_constant,u_turn"),
    ("lausanne", "links.csv", "trips.csv", "length_m,constant,u_turn"),
]


def city(n_links: int, weights: dict[str, float] = CITY_WEIGHTS) -> RouteModel:
    """Return a model on a lattice with 70% of its streets and at least `n_links` links."""
    return RouteModel.of(generate_city(int((n_links / 2.78) ** 0.5) + 2, seed=0), weights)


def web(n_nodes: int, n_links: int) -> RouteModel:
    """Return a model on a random graph, which has no small cuts: pages and clicks, say."""
    generator = np.random.default_rng(0)
    tails, heads = generator.integers(n_nodes, size=(2, n_links))
    network = Network.of(tails, heads, {"distance": generator.uniform(0, 2, n_links)})
    return RouteModel.of(network, {"distance": -1.0, "constant": -3.0}, Ends("node", "node"))


def random_trips(model: RouteModel, n_trips: int, n_destinations: int | None = None) -> Trips:
    """Simulate trips between random places. By default each has a destination of its own."""
    generator, places = np.random.default_rng(1), _connected_places(model)
    goals = generator.choice(places, n_destinations or n_trips, replace=False)
    origins, destinations = generator.choice(places, n_trips), np.resize(goals, n_trips)
    apart = origins != destinations
    return model.sample(origins[apart], destinations[apart], seed=2)


def _connected_places(model: RouteModel) -> np.ndarray:
    """Return the most links, or nodes, that can all reach one another."""
    network, place = model.network, model.ends.origin
    labels = network.labels(place).values
    tails, heads = network.turns if place == "link" else (network.tails, network.heads)
    arcs = csr_array((np.ones(len(tails)), (tails, heads)), (len(labels), len(labels)))
    part = csgraph.connected_components(arcs, connection="strong")[1]
    return labels[part == np.bincount(part).argmax()]
