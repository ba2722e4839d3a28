"""Occupancy measures: where a policy spends its time."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats
from ulterior.model.checking.binding import pairs_taken
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.mdp import MDP
from ulterior.model.policies.adapters import as_tabular
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.chains import ChainSystem, require_ending
from ulterior.plan.soft.device.runtime import Device, uses_gpu

OccupancyKind = Literal["discounted", "average", "per-step"]

_LEAKS = (1e-6, 1e-9)  # With less, rounding would show.
_AVERAGES = 4
_SETTLED = 1e-5


def occupancy(
    mdp: MDP,
    policy: Any,
    kind: OccupancyKind = "discounted",
    *,
    start: Any = None,
    steps: int | None = None,
    by_pair: bool = False,
    device: Device = "cpu",
) -> Floats:
    """Return how much `policy` uses each (state, action), given P_h(s, a), its chance at time h.

    | kind         | formula        | shape     | sums to, if no episode ends       |
    |--------------|----------------|-----------|-----------------------------------|
    | "discounted" | Σ_h γ^h P_h    | (S, A)    | Σ_h γ^h: H, or 1 / (1 − γ)        |
    | "average"    | Σ_h P_h / H    | (S, A)    | 1                                 |
    | "per-step"   | P_h            | (H, S, A) | 1 at each step, so H in all       |

    The discounted occupancy times the rewards is the policy's expected return, if they do not vary
    with the step and there are no final values. A terminal state is visited once, and its visit is
    shared equally among the actions.

    Args:
        policy: Any policy; or `Demonstrations`, for the visits of their average episode.
        start: In place of the MDP's own; with neither, uniform over the non-terminal states.
        steps: H, if not the MDP's horizon. With no horizon, "average" and "per-step" need it.
        by_pair: Return one entry for each available pair, in place of (S, A).
        device: "gpu" follows the policy on a GPU.
    """
    check_choice("kind", kind, ("discounted", "average", "per-step"))
    if (length := check_steps(mdp, steps)) is None and kind != "discounted":
        raise InputError(f"With no horizon, the {kind} occupancy needs steps=.")
    if length and kind == "per-step":
        require_memory(16.0 * length * len(mdp.pairs), "This occupancy", "Ask for the average.")
    if isinstance(policy, Demonstrations):
        if start is not None:
            raise InputError("Demonstrations have their own starts, so leave out start=.")
        masses = _observed(mdp, policy, kind, length)
        return masses if by_pair else mdp.pairs.to_grid(masses, 0.0, share=True)
    is_on_gpu, tabular = uses_gpu(device), policy_in(mdp, policy)
    first = mdp.start_distribution(start)
    if length is None:
        probabilities = tabular.pair_probabilities()
        if mdp.discount == 1:
            probabilities = require_ending(mdp, probabilities, first)
        masses = _visits(mdp, probabilities, first, is_on_gpu)
    elif is_on_gpu:
        from ulterior.plan.soft.device.occupancies import pair_visits

        discount = mdp.discount if kind == "discounted" else 1.0
        masses = pair_visits(mdp, tabular, first, length, discount, kind == "per-step")
        masses /= length if kind == "average" else 1
    elif kind == "per-step":
        masses = np.array(list(_each_step(mdp, tabular, first, length)))
    else:
        masses = np.zeros(len(mdp.pairs))
        for step, flows in enumerate(_each_step(mdp, tabular, first, length)):
            masses += flows * (mdp.discount**step if kind == "discounted" else 1 / length)
    return masses if by_pair else mdp.pairs.to_grid(masses, 0.0, share=True)


def _observed(mdp: MDP, shown: Demonstrations, kind: OccupancyKind, length: int | None) -> Floats:
    """Return each pair's visits in an average episode, with its arrival in a terminal state."""
    if not shown.ordered:
        raise InputError("Unordered draws have no times or episodes. Give whole episodes.")
    pairs, weights = pairs_taken(mdp, shown), shown.counted_weights(slice(None))
    offsets = np.unique(shown.offsets)  # An episode with no decision does not count.
    firsts, lasts = offsets[:-1], offsets[1:] - 1
    times = shown.steps - (0 if mdp.horizon else shown.steps[firsts].repeat(np.diff(offsets)))
    ahead = shown.next_states
    ends = lasts[(ahead[lasts] >= 0) & mdp.terminal[ahead[lasts].clip(0)]]
    ends = ends[~mdp.terminal[shown.states[ends]]]
    pairs = np.append(pairs, mdp.pairs.offsets[ahead[ends]])
    times = np.append(times, times[ends] + 1)
    shares = np.append(weights, weights[ends]) / weights[firsts].sum()
    kept = times < (length or np.inf)
    pairs, times, shares = pairs[kept], times[kept], shares[kept]
    if length and kind == "per-step":
        cells = times * np.int64(len(mdp.pairs)) + pairs
        return sums_by(cells, shares, length * len(mdp.pairs)).reshape(length, -1)
    shares *= 1 / length if length and kind == "average" else mdp.discount**times
    return sums_by(pairs, shares, len(mdp.pairs))


def policy_in(mdp: MDP, policy: Any) -> TabularPolicy:
    """Return any policy as a table over the MDP's pairs, if it takes only what is available."""
    tabular = as_tabular(policy, mdp.pairs, mdp.horizon)
    for step in range(0 if mdp.offered is None else len(mdp.offered)):
        closed = mdp.closed_at(step)
        if closed is not None and (wrong := closed & (tabular.pair_probabilities(step) > 0)).any():
            raise InputError(
                f"At step {step}, {mdp.pairs.describe(wrong.argmax())} is unavailable, so its "
                "probability then must be 0. Give the policy by step, with the shape (H, S, A)."
            )
    return tabular


def check_steps(mdp: MDP, steps: int | None) -> int | None:
    """Return how many steps to follow a policy for: `steps`, or else the horizon."""
    if steps is None:
        return mdp.horizon
    if mdp.horizon is not None and check_count("steps", steps) > mdp.horizon:
        raise InputError(f"steps is {steps}, beyond the horizon of {mdp.horizon}.")
    return check_count("steps", steps)


def _each_step(mdp: MDP, policy: TabularPolicy, masses: Floats, length: int) -> Iterator[Floats]:
    for step in range(length):
        flows = policy.pair_probabilities(step) * masses[mdp.pairs.states]
        yield flows
        masses = (mdp.arrivals if mdp.layers is None else mdp.transitions_at(step).T) @ flows


def _visits(mdp: MDP, probabilities: Floats, start: Floats, is_on_gpu: bool = False) -> Floats:
    """Return π d, where d = start + γ P_πᵀ d: each pair's discounted visits, with no horizon."""
    if is_on_gpu:
        from ulterior.plan.soft.device.occupancies import state_visits

        masses = state_visits(mdp, probabilities, start)
    else:
        (system := ChainSystem(mdp)).set_policy(probabilities)
        masses = system.visits(start)
    if not np.isfinite(masses).all():
        raise UnboundedError(
            "Under this policy, episodes last too long for their totals to be computed."
        )
    return np.asarray(probabilities * masses[mdp.pairs.states])


def discounted_by_step(mdp: MDP, policy: TabularPolicy, start: Any = None) -> Floats:
    """Return γ^h P_h for each time and pair; or with no horizon their sum, as the only row."""
    if mdp.horizon is None:
        return occupancy(mdp, policy, start=start, by_pair=True)[None]
    visits = occupancy(mdp, policy, "per-step", start=start, by_pair=True)
    return visits * mdp.discount ** np.arange(mdp.horizon)[:, None]


def whole_episode(mdp: MDP, probabilities: Floats, start: Floats) -> Floats:
    """Return each pair's expected visits, with none discounted, in an episode with no horizon.

    A state whose `probabilities` are all 0 ends it too.
    """
    if not mdp.pair_transitions.nnz:  # The first choice is the whole episode.
        return np.asarray(probabilities * start[mdp.pairs.states])
    return _visits(mdp.replace(discount=1), probabilities, start)


class LongRun:
    """Finds each pair's share of the steps in the long run, for one like policy after another.

    The average over a time of about 1 / leak is taken a few times over. That leaves the limit as it
    is, and damps all else, even on a chain that is periodic or in several parts.

    Attributes:
        is_settled: False if any policy's shares still depend on the start after millions of steps,
            or billions where they are seen to move. They are then the shares at about that time.
    """

    def __init__(self) -> None:
        self._system: ChainSystem | None = None  # It remembers which way of solving works.
        self._leak: float | None = None  # Keeping to one keeps the shares smooth in the policy.
        self.is_settled = True

    def shares(self, mdp: MDP, probabilities: Floats, start: Floats) -> Floats:
        """Return them, for episodes that never end."""
        for leak in _LEAKS if self._leak is None else [self._leak]:
            leaking = mdp.replace(discount=1 - leak)
            self._system = system = self._system or ChainSystem(leaking)
            system.move(leaking)
            system.set_policy(probabilities)
            masses, change = _averaged(system, start)
            if change < _SETTLED:
                break
        if self._leak is None:
            elsewhere = masses * np.random.default_rng(0).random(len(masses))
            gap = np.abs(_averaged(system, elsewhere)[0] - masses).sum()
            self._leak, change = leak, max(change, gap)
        self.is_settled &= bool(change < _SETTLED)
        return np.asarray(probabilities * masses[mdp.pairs.states])


def _averaged(system: ChainSystem, masses: Floats) -> tuple[Floats, float]:
    """Return the masses after a few averages over time, and how much the last one moved them."""
    for done in range(_AVERAGES):
        earlier, masses = masses, system.visits(masses, is_nearly_stationary=done > 0)
        masses /= masses.sum()
        if (change := float(np.abs(masses - earlier).sum())) < _SETTLED**2:
            break
    return masses, change
