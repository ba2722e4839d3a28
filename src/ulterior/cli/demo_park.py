"""The demo's simulated walkers, who cross a park on a grid."""

from pathlib import Path

import numpy as np

from ulterior.imitate.maxent.irl import MaxEntFit
from ulterior.io.steps.features import write_features
from ulterior.io.steps.fitting import fit_tables
from ulterior.io.steps.logs import write_steps
from ulterior.io.steps.mdp import write_transitions
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.simulation import simulate
from ulterior.plan.soft_values import soft_value_iteration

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
_TRUE = {"step": -2.0, "grass": -0.6, "mud": -2.0, "shade": 0.3}
_MOVES = {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}
_STUMBLE = 0.1
_WALKERS = 1000


def demo_park(folder: Path, seed: int) -> tuple[MaxEntFit, dict[str, float]]:
    """Write the walkers' three tables, and return the fit of those files and the true weights."""
    mdp, ground = _park(), np.array(list("".join(_PARK)))
    kinds = {name: ground == mark for name, mark in _GROUND.items()}
    features = Features.of({"step": ground != "C"} | kinds, mdp.pairs)
    rewarded = mdp.replace(pair_rewards=features.rewards(np.array(list(_TRUE.values()))))
    walks = simulate(mdp, soft_value_iteration(rewarded).policy, _WALKERS, seed=seed)
    steps, transitions, table = (folder / f"{n}.csv" for n in ("steps", "transitions", "features"))
    write_steps(walks, mdp, steps)
    write_transitions(mdp, transitions)
    write_features(features, table)
    fit = fit_tables(
        steps, transitions=transitions, features=table, discount=DISCOUNT, terminal=GOAL
    )
    return fit, _TRUE


def _park() -> MDP:
    shape = len(_PARK), len(_PARK[0])
    cells = np.array(list(np.ndindex(shape)))
    ahead = [np.ravel_multi_index((cells + move).T, shape, "clip") for move in _MOVES.values()]
    meant = np.eye(len(cells))[np.transpose(ahead)]
    return MDP(
        (1 - _STUMBLE) * meant + _STUMBLE * meant.mean(axis=1, keepdims=True),
        discount=DISCOUNT,
        terminal=GOAL,
        states=[f"r{row}c{column}" for row, column in cells],
        actions=_MOVES,
    )
