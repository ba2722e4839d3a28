"""Soft value iteration: the best policy when entropy is rewarded too."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.core.arrays import EPSILON
from ulterior.core.checks import check_positive
from ulterior.core.errors import UnboundedError
from ulterior.core.types import Floats, Ints
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.model.policies.tabular import StochasticPolicy, TabularPolicy
from ulterior.plan.soft.device.runtime import Device, uses_gpu
from ulterior.plan.soft.finite import FiniteSweeps
from ulterior.plan.soft.myopic import MyopicSweeps
from ulterior.plan.soft.newton import NewtonSweeps
from ulterior.plan.soft.stationary import StationarySweeps
from ulterior.plan.soft.sweeps import NO_KEYS, SoftValues, Sweeps
from ulterior.plan.solution import Solution


def soft_value_iteration(mdp: MDP, temperature: float = 1.0, *, device: Device = "cpu") -> Solution:
    """Maximise the expected discounted sum of r(s, a) − temperature · log π(a|s).

    The solution is V(s) = T log Σ_a exp(Q(s, a) / T), with Q = r + γ P V and π = softmax(Q / T).
    With a horizon this is one backward sweep. With none, Newton's method solves the equation to
    rounding in a handful of steps, at any discount.

    Args:
        device: With "gpu" and a horizon, the policy stays on the GPU for as long as it is kept.

    Raises:
        UnboundedError: At discount 1 with no horizon, if never ending would earn without limit.

    Example:
        >>> two_arms = MDP([[[1.0], [1.0]]], [[0.0, 0.0]], horizon=10)
        >>> float(soft_value_iteration(two_arms).values[0].round(6))  # 10 log 2
        6.931472
    """
    temperature = check_positive("temperature", temperature)
    final = None if mdp.final_values is None else mdp.final_values / temperature
    scaled = mdp.replace(pair_rewards=mdp.pair_rewards / temperature, final_values=final)
    sweeps, n_states = sweeps_for(scaled, device), mdp.n_states
    n_times = min(mdp.horizon or 1, 2)
    solved = solve_or_raise(sweeps, scaled.pair_rewards, np.arange(n_times * n_states))
    values, ahead = temperature * solved.values[:n_states], temperature * solved.values[-n_states:]
    if isinstance(sweeps, NewtonSweeps):
        bound, iterations = temperature * sweeps.error_bound, sweeps.iterations
    else:
        iterations = mdp.horizon or 1
        ahead = mdp.values_at_end if mdp.horizon == 1 else ahead
        bound = temperature * _rounding_bound(scaled, iterations)
    policy = soft_policy(scaled, solved)
    return Solution(mdp, values, ahead, policy, float(bound), iterations, "soft value iteration")


def _rounding_bound(mdp: MDP, horizon: int) -> float:
    """A backward sweep is exact but for the rounding of each step's sums."""
    most_actions = np.diff(mdp.pairs.offsets).max()
    terms = np.diff(mdp.pair_transitions.indptr).max() + most_actions + 8
    steps = min(horizon, 1 / max(1 - mdp.discount, 1e-300))
    largest = steps * (np.abs(mdp.pair_rewards).max() + np.log(most_actions)) + 1
    return float(EPSILON * terms * steps * (largest + np.abs(mdp.values_at_end).max()))


def sweeps_for(mdp: MDP, device: Device = "cpu") -> Sweeps:
    """Return the work space that suits the MDP's horizon and discount."""
    if uses_gpu(device):
        from ulterior.plan.soft.device.finite import DeviceFiniteSweeps
        from ulterior.plan.soft.device.stationary import DeviceStationarySweeps

        return DeviceFiniteSweeps(mdp, mdp.horizon) if mdp.horizon else DeviceStationarySweeps(mdp)
    if mdp.horizon is not None:
        return FiniteSweeps(mdp, mdp.horizon)
    return StationarySweeps(mdp) if mdp.discount else MyopicSweeps(mdp)


def solve_or_raise(
    sweeps: Sweeps, pair_rewards: Floats, keys: Ints = NO_KEYS, probabilities: Floats | None = None
) -> SoftValues:
    """Like `sweeps.solve`, but raise an error that names a state whose value is infinite."""
    if solved := sweeps.solve(pair_rewards, keys, probabilities):
        return solved
    if isinstance(sweeps, NewtonSweeps) and sweeps.mdp.discount == 1:
        raise UnboundedError(
            f"The soft value of state {sweeps.mdp.states[sweeps.worst_state]!r} is infinite: its "
            "rewards and entropy add up for ever if the episode never ends. Make each step cost "
            "more, or give a horizon or a discount below 1."
        )
    raise UnboundedError("The soft values overflow; scale the rewards down.")


def soft_policy(mdp: MDP, solved: SoftValues) -> TabularPolicy:
    """Return the soft-optimal policy for the MDP's rewards, whose solution is at hand."""
    if mdp.horizon is None:
        return StochasticPolicy(mdp.pairs, solved.sweeps.policy_at(0))
    policy = SoftPolicy(mdp)
    vars(policy).update(_solution=solved, _device=getattr(solved.sweeps, "device", "cpu"))
    return policy


def leave_gpu(policy: TabularPolicy) -> None:
    """Free what a policy holds on a GPU. It is solved there again if it is asked anything."""
    if vars(policy).get("_device") == "gpu":
        vars(policy).update(_solution=None)


@dataclass(frozen=True, eq=False, repr=False)
class SoftPolicy(TabularPolicy):
    """The soft-optimal policy of an MDP with a horizon, at temperature 1.

    It stores the MDP, not H × S × A numbers, and computes the steps that are asked for.
    """

    mdp: MDP

    def __post_init__(self) -> None:
        vars(self).update(_solution=None, _device="cpu", _lock=threading.Lock())

    def __reduce__(self) -> tuple[Any, ...]:
        return SoftPolicy, (self.mdp,)  # For copies and other processes: the rest is a cache.

    @property
    def pairs(self) -> Pairs:  # type: ignore[override]
        return self.mdp.pairs

    @property
    def horizon(self) -> int | None:
        return self.mdp.horizon

    @contextmanager
    def solved(self, device: Device | None = None) -> Iterator[Sweeps]:
        """Lend a work space with its solution: by default, where it was first found."""
        cache = vars(self)
        with cache["_lock"]:
            is_own = device in (None, cache["_device"])
            if not (is_own and (solution := cache["_solution"])):
                sweeps = sweeps_for(self.mdp, device or cache["_device"])
                solution = solve_or_raise(sweeps, self.mdp.pair_rewards)
                cache.update({"_solution": solution} if is_own else {})
            yield solution.sweeps

    def _probabilities_at(self, step: int) -> Floats:
        with self.solved() as sweeps:
            return sweeps.policy_at(step)

    def _choices(self, state: int, step: int) -> Floats:
        with self.solved() as sweeps:
            return sweeps.policy_at(step, slice(*self.pairs.offsets[state : state + 2]))

    def probabilities_of(self, steps: Ints, pairs: Ints) -> Floats:
        with self.solved() as sweeps:
            return sweeps.policy_of(steps, pairs)
