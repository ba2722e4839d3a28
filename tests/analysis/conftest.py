"""Simulated experts, and their fits."""

import numpy as np
import pytest
from worlds import expert, grid

import ulterior as ul


class Walkers:
    """A 4 × 4 grid with two features of states and one of actions."""

    names = ("goal", "mud", "north")

    def __init__(self, horizon):
        self.transitions = grid(4)
        self.mdp = ul.MDP(self.transitions, discount=0.9, horizon=horizon)
        self.features = np.zeros((16, 4, 3))
        self.features[15, :, 0] = self.features[[5, 6, 9], :, 1] = self.features[:, 0, 2] = 1

    def episodes(self, weights, count, seed=0):
        policy = expert(self.mdp, self.features, np.array(weights))
        return list(ul.simulate(self.mdp, policy, count, steps=20, seed=seed))

    def fit(self, episodes, groups=None, frequency_weights=None, **options):
        shown = ul.Demonstrations(
            *zip(*episodes, strict=True), groups=groups, frequency_weights=frequency_weights
        )
        return ul.maxent_irl(self.mdp, self.features, shown, names=self.names, **options)


@pytest.fixture(params=[None, 20], ids=["no horizon", "horizon"])
def walkers(request):
    return Walkers(request.param)


@pytest.fixture
def walk_fit(walkers):
    return walkers.fit(walkers.episodes([1.0, -1.0, 0.5], 150))


class Drivers:
    def __init__(self):
        self.city = ul.routes.generate_city(7, kept=0.9, seed=1)

    def trips(self, length, left, count, seed=0):
        rng = np.random.default_rng(seed)
        weights = {"length_km": length, "left_turn": left, "u_turn": -3.0}
        model = ul.routes.RouteModel.of(self.city, weights)
        return model.sample(*rng.choice(self.city.links.values, (2, count)), seed=rng)

    def fit(self, *parts, **options):
        trips = ul.routes.Trips.of(self.city, [route for part in parts for route in part])
        trips.columns["part"] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        return ul.routes.fit(trips, "length_km,left_turn,u_turn", **options)


@pytest.fixture(scope="session")
def drivers():
    return Drivers()


@pytest.fixture(scope="session")
def drive_fit(drivers):
    return drivers.fit(drivers.trips(-14, -0.8, 300))


@pytest.fixture(scope="session")
def buses(real_data):
    folder = real_data / "rust_bus"
    tables = {name: folder / f"{name}.csv" for name in ("transitions", "features")}
    return ul.fit_tables(folder / "steps.csv", discount=0.9999, **tables)
