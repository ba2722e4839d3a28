"""The demo's simulated experts: their tables, and the fits of those files."""

from pathlib import Path
from typing import Any

import numpy as np

import ulterior as ul

DISCOUNT = 0.98
GOAL = "r0c11"

_GROUND = {"grass": ".", "mud": "~", "shade": "T"}
_PARK = (
    "TTTT....~~ C",
    "TT       ~ .",
    "T  ..~~.   .",
    ". ..~~~~.. T",
    ". ...~~..  T",
    ".   ....  TT",
    "~~. TTT  .TT",
    "~..      ...",
)
_WALKERS_WEIGHTS = {"step": -2.0, "grass": -0.6, "mud": -2.0, "shade": 0.3}
_MOVES = {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}
_STUMBLE = 0.1
_WALKERS = 1000
_DRIVERS_WEIGHTS = {"length_km": -12.0, "road=main": 0.3, "left_turn": -0.8, "u_turn": -3.0}
_BLOCKS_ACROSS, _N_TRIPS, _N_ZONES = 30, 2_000, 12
_N_TRACES, _METRES_BETWEEN_FIXES, _NOISE = 500, 150.0, 10.0

_OWNERS_WEIGHTS = {"new_machine": 4.0, "upkeep": 0.8}
_N_MACHINES, _N_MONTHS = 300, 60
_MODEL_FILE = """\
discount = 0.95

[columns]
episode = "machine"
step = "month"
action = "choice"

[states.hours]
width = 100
bins = 30
moves = "increments"
reset = "action == 'renew'"

[states.price]
given = ["price"]

[features]
new_machine = "-price / 1000 * (action == 'renew')"
upkeep = "-hours / 1000 * (action == 'keep')"
"""


def demo_panel(folder: Path, seed: int) -> tuple[ul.imitate.MaxEntFit, dict[str, float]]:
    """Write machines.csv and machines.toml; return the fit of those files and the true weights."""
    wear, price = np.divmod(np.arange(30 * 3), 3)
    prices, bins = np.array([800, 1000, 1200]), np.arange(30)
    rises = {0: 0.3, 1: 0.5, 2: 0.2}  # In a month, by so many bins of 100 hours.
    ageing = np.sum(
        [share * np.eye(30)[np.minimum(bins + by, 29)] for by, share in rises.items()], 0
    )
    moves = [np.kron(ageing[start], 0.1 + 0.7 * np.eye(3)) for start in (bins, 0 * bins)]
    costs = np.column_stack([wear / 10, prices[price] / 1000]) * [*_OWNERS_WEIGHTS.values()][::-1]
    mdp = ul.MDP(np.stack(moves, axis=1), -costs, discount=0.95, start=(wear == 0) / 3)
    rng = np.random.default_rng(seed)
    log = ul.simulate(
        mdp, ul.soft_value_iteration(mdp).policy, _N_MACHINES, steps=_N_MONTHS, seed=rng
    )
    panel = {
        "machine": log.episode_of,
        "month": log.steps,
        "hours": 100 * wear[log.states] + rng.integers(100, size=log.n_steps),
        "price": prices[price[log.states]],
        "choice": np.array(["keep", "renew"])[log.actions],
    }
    ul.io.write_table(panel, folder / "machines.csv")
    (folder / "machines.toml").write_text(_MODEL_FILE, encoding="utf-8")
    return ul.fit_panel(folder / "machines.csv", folder / "machines.toml"), dict(_OWNERS_WEIGHTS)


def demo_park(folder: Path, seed: int) -> tuple[ul.imitate.MaxEntFit, dict[str, float]]:
    """Write the walkers' three tables, and return the fit of those files and the true weights."""
    mdp, ground = _park(), np.array(list("".join(_PARK)))
    kinds = {name: ground == mark for name, mark in _GROUND.items()}
    features = ul.Features.of({"step": ground != "C"} | kinds, mdp.pairs)
    rewarded = mdp.replace(pair_rewards=features.rewards(np.array(list(_WALKERS_WEIGHTS.values()))))
    walks = ul.simulate(mdp, ul.soft_value_iteration(rewarded).policy, _WALKERS, seed=seed)
    steps, transitions, table = (folder / f"{n}.csv" for n in ("steps", "transitions", "features"))
    ul.io.write_steps(walks, mdp, steps)
    ul.io.write_transitions(mdp, transitions)
    ul.io.write_features(features, table)
    fit = ul.fit_tables(
        steps, transitions=transitions, features=table, discount=DISCOUNT, terminal=GOAL
    )
    return fit, _WALKERS_WEIGHTS


def _park() -> ul.MDP:
    shape = len(_PARK), len(_PARK[0])
    cells = np.array(list(np.ndindex(shape)))
    ahead = [np.ravel_multi_index((cells + move).T, shape, "clip") for move in _MOVES.values()]
    meant = np.eye(len(cells))[np.transpose(ahead)]
    return ul.MDP(
        (1 - _STUMBLE) * meant + _STUMBLE * meant.mean(axis=1, keepdims=True),
        discount=DISCOUNT,
        terminal=GOAL,
        states=[f"r{row}c{column}" for row, column in cells],
        actions=_MOVES,
    )


def demo_routes(folder: Path, seed: int) -> tuple[ul.routes.RouteFit, dict[str, float]]:
    """Write the city's links, nodes, trips, traces and demand; return the fit and true weights."""
    generator = np.random.default_rng(seed)
    city = ul.routes.generate_city(_BLOCKS_ACROSS, kept=0.85, seed=generator)
    drivers = ul.routes.RouteModel.of(city, _DRIVERS_WEIGHTS)
    trips = drivers.sample(*generator.choice(city.links.values, (2, _N_TRIPS)), seed=generator)
    zones = generator.choice(city.labels("node").values, _N_ZONES, replace=False)
    origins, destinations = zones[np.array(np.nonzero(~np.eye(_N_ZONES, dtype=bool)))]
    demands = generator.integers(20, 200, len(origins))
    tables = {
        "links": city.table(),
        "nodes": city.node_table(),
        "trips": {name: trips.table()[name] for name in ("trip_id", "step", "link_id")},
        "traces": _traces(trips.select(slice(_N_TRACES)), generator),
        "demand": {"origin_node": origins, "destination_node": destinations, "demand": demands},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        ul.io.write_table(table, folder / f"{name}.csv")

    network = ul.io.read_network(folder / "links.csv", nodes=folder / "nodes.csv")
    observed = ul.io.read_trips(folder / "trips.csv", network)
    return ul.routes.fit(observed, list(_DRIVERS_WEIGHTS)), dict(_DRIVERS_WEIGHTS)


def _traces(trips: ul.routes.Trips, generator: np.random.Generator) -> dict[str, Any]:
    """Return noisy fixes along some trips, which set out a minute apart."""
    fixes = ul.routes.simulate_traces(trips, _METRES_BETWEEN_FIXES, _NOISE, seed=generator).table()
    seconds = np.ceil(fixes["time"] + 60 * fixes["trip_id"]).astype("m8[s]")
    places = {axis: fixes[axis].round(6) for axis in ("lon", "lat")}
    return {
        "trip_id": fixes["trip_id"],
        "time": np.datetime64("2026-03-02T07:00") + seconds,
    } | places
