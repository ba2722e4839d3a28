"""Small networks, and slow answers about them that share nothing with the product's method."""

import itertools

import numpy as np

from ulterior.routes import Ends, Network

EVERY_ENDS = [Ends(*ends) for ends in itertools.product(*[["link", "node"]] * 2, [False, True])]
WITH_TURNS = {"length": -1.0, "constant": -1.2, "u_turn": -0.7}
WITHOUT_TURNS = {"length": -1.0, "constant": -1.2}


def random_network(seed, n_nodes=6, n_links=14):
    """A ring, so that every pair has a route, and random links: parallel ones and loops too."""
    generator, ring = np.random.default_rng(seed), np.arange(n_nodes)
    tails, heads = generator.integers(n_nodes, size=(2, n_links - n_nodes))
    lengths = {"length": generator.uniform(0.2, 1.5, n_links)}
    return Network.of(np.append(ring, tails), np.append(np.roll(ring, -1), heads), lengths)


class Dense:
    """One journey's sums, from the inverse of a links × links matrix."""

    def __init__(self, network, weights, ends, origin, destination, closed=()):
        tails, heads, links = network.tails, network.heads, np.arange(len(network.links))
        attributes = network.link_attributes | {"constant": np.ones(len(links))}
        entering = np.exp(sum(w * attributes[n] for n, w in weights.items() if n != "u_turn"))
        entering[list(closed)] = 0
        turning = np.exp(weights.get("u_turn", 0) * (tails[:, None] == heads))
        self.arcs = (heads[:, None] == tails) * turning * entering
        self.first = (
            1.0 * (links == origin) if ends.origin == "link" else entering * (tails == origin)
        )
        self.last = 1.0 * ((links if ends.destination == "link" else heads) == destination)
        self.empty = float(ends.origin == ends.destination == "node" and origin == destination)
        if ends.first_arrival:
            self.arcs[self.last > 0] = 0
            self.first *= 1 - self.empty
        self.sums = np.linalg.inv(np.eye(len(links)) - self.arcs)
        self.total = self.first @ self.sums @ self.last + self.empty

    @property
    def flows(self):
        return (self.first @ self.sums) * (self.sums @ self.last) / self.total

    def routes(self, least):
        """Return {route: probability} for every route whose probability is above `least`."""
        onward, found = self.sums @ self.last, {}
        begun = [((link,), weight / self.total) for link, weight in enumerate(self.first)]
        while begun:
            route, weight = begun.pop()
            if weight * onward[route[-1]] > least:
                if weight * self.last[route[-1]] > least:
                    found[route] = weight
                begun += [
                    ((*route, j), weight * m) for j, m in enumerate(self.arcs[route[-1]]) if m
                ]
        return found


def random_pairs(network, ends, count, seed, apart=False):
    generator = np.random.default_rng(seed)
    origins = generator.integers(len(network.labels(ends.origin)), size=count)
    n_goals = len(network.labels(ends.destination))
    if apart and ends.origin == ends.destination:
        return origins, (origins + generator.integers(1, n_goals, count)) % n_goals
    return origins, generator.integers(n_goals, size=count)
