"""The equations of planning and of Maximum Entropy inverse RL, in the order they are taught.

Start here. The engines in `plan.hard` and `plan.soft` compute the same things much faster, and are
tested against this file. Every function is pure, and runs on NumPy's arrays or on JAX's, under
`jit` and `grad` too, which is how a GPU runs them. Only axes are checked, and each loop runs as
often as it is told to.

There are S states, A actions, H steps and d features. A `policy` π(a|s) has the shape (S, A), and
`policies` has one for each step. With no horizon take a long one: what lies beyond shrinks as γ^H.

Example:
    >>> two_arms = ArrayMDP(np.ones((1, 2, 1)), np.zeros((1, 2)), discount=1, start=np.ones(1))
    >>> features, expert = np.array([[[0.0], [1.0]]]), np.array([[1.0, 3.0]])
    >>> *_, (weights, policies) = maxent_irl(two_arms, features, expert, 4, 4.0, 30)
    >>> weights.round(4), policies[0].round(4)  # log 3, and the expert's shares
    (array([1.0986]), array([[0.25, 0.75]]))
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.errors import InputError
from ulterior.model.mdp import MDP

Array: TypeAlias = Any


class ArrayMDP(NamedTuple):
    """An MDP as bare arrays. `arrays_of` makes one from an `MDP`.

    Attributes:
        transitions: P(s' | s, a), of shape (S, A, S); or (S·A, S), which may be sparse.
        rewards: r(s, a), of shape (S, A), with −inf for an unavailable action.
        discount: γ.
        start: μ(s), of shape (S,).
        terminal: Whether each state ends the episode. Its transitions are then all 0.
        final_values: V_H(s), of shape (S,).
    """

    transitions: Array
    rewards: Array
    discount: float
    start: Array = None
    terminal: Array = False
    final_values: Array = 0.0


# 1. The Bellman equations (Bellman, 1957)


def q_values(mdp: ArrayMDP, values: Array) -> Array:
    """Q(s, a) = r(s, a) + γ Σ_s' P(s' | s, a) V(s')"""
    return mdp.rewards + mdp.discount * (mdp.transitions @ values).reshape(mdp.rewards.shape)


def state_values(policy: Array, q: Array) -> Array:
    """V(s) = Σ_a π(a|s) Q(s, a), where an action that is never taken may have Q = −inf."""
    xp = q.__array_namespace__()
    return (policy * xp.where((policy == 0) & (q == -xp.inf), 0, q)).sum(axis=-1)


def expectation_backup(mdp: ArrayMDP, policy: Array, q: Array) -> Array:
    """(T^π Q)(s, a) = r(s, a) + γ E_s' Σ_a' π(a'|s') Q(s', a'), whose fixed point is Q^π."""
    return q_values(mdp, state_values(policy, q))


def optimality_backup(mdp: ArrayMDP, q: Array) -> Array:
    """(T Q)(s, a) = r(s, a) + γ E_s' max_a' Q(s', a'), whose fixed point is Q*."""
    return q_values(mdp, q.max(axis=-1))


# 2. Planning


def value_iteration(mdp: ArrayMDP, iterations: int) -> Array:
    """Repeat Q ← T Q from Q = V_H, which gives the optimal Q with that many steps to go.

    Each repeat shrinks the largest distance from Q* by the factor γ (Bellman, 1957).
    """
    q = (mdp.rewards.__array_namespace__().zeros_like(mdp.rewards.T) + mdp.final_values).T
    for _ in range(iterations):
        q = optimality_backup(mdp, q)
    return q


def policy_evaluation(mdp: ArrayMDP, policy: Array) -> Array:
    """Return Q^π with no horizon, by solving V = r_π + γ P_π V."""
    xp = policy.__array_namespace__()
    identity = xp.eye(len(policy))
    chain = next_states(mdp, identity[:, :, None] * policy)  # P_π: one step on from each state.
    values = xp.linalg.solve(identity - mdp.discount * chain, state_values(policy, mdp.rewards))
    return q_values(mdp, values)


def greedy(q: Array) -> Array:
    """Return the policy that takes argmax_a Q(s, a)."""
    return q.__array_namespace__().eye(q.shape[-1])[q.argmax(axis=-1)]


def policy_iteration(mdp: ArrayMDP, iterations: int) -> Array:
    """Repeat π ← greedy(Q^π). Each policy is better, until one is optimal (Howard, 1960)."""
    policy = greedy(mdp.rewards)
    for _ in range(iterations):
        policy = greedy(policy_evaluation(mdp, policy))
    return policy


# 3. Where a policy goes


def next_states(mdp: ArrayMDP, visits: Array) -> Array:
    """P_{h+1}(s') = Σ_{s, a} P_h(s, a) P(s' | s, a), from `visits` P_h of shape (..., S, A)."""
    return visits.reshape(*visits.shape[:-2], -1) @ mdp.transitions.reshape(mdp.rewards.size, -1)


def visits_by_step(mdp: ArrayMDP, policies: Array) -> Array:
    """P_h(s, a) = P_h(s) π_h(a|s), from P_0(s) = μ(s); shape (H, S, A)."""
    states, visits = mdp.start, []
    for policy in _with_axes("policies", policies, "H, S, A"):
        visits.append(states[:, None] * policy)
        states = next_states(mdp, visits[-1])
    return states.__array_namespace__().stack(visits)


def occupancy(mdp: ArrayMDP, policies: Array) -> Array:
    """d^π(s, a) = Σ_h γ^h P_h(s, a), whose sum over a is d^π(s). The expected return is Σ d^π r.

    At γ = 1 it is often divided by H, to sum to 1, and the expected return is then H · E_d r.
    """
    return sum(mdp.discount**h * visits for h, visits in enumerate(visits_by_step(mdp, policies)))


# 4. Maximum Entropy inverse RL (Ziebart, Maas, Bagnell and Dey, 2008)


def with_linear_reward(mdp: ArrayMDP, features: Array, weights: Array) -> ArrayMDP:
    """r(s, a) = w · φ(s, a) wherever a is available, for `features` φ of shape (S, A, d).

    Features of the state alone have the shape (S, 1, d).
    """
    features = _with_axes("features", features, "S, A or 1, d")
    xp = features.__array_namespace__()
    return mdp._replace(rewards=xp.where(mdp.rewards > -xp.inf, features @ weights, -xp.inf))


def lagrangian(
    mdp: ArrayMDP, features: Array, expert: Array, policies: Array, weights: Array
) -> Array:
    """L(π, w) = Σ d^π log π + w · (Σ d^expert φ − Σ d^π φ), given the `expert`'s occupancy.

    The policy of most entropy that has the expert's features solves min_π max_w L. Soft value
    iteration minimises it, which leaves the dual, w · Σ d^expert φ − E_μ V_0.
    """
    values = soft_policy_evaluation(with_linear_reward(mdp, features, weights), policies)
    return (expert * (features @ weights)).sum() - mdp.start @ values


def feature_matching_gradient(features: Array, expert: Array, learner: Array) -> Array:
    """∇_w L = Σ_{s, a} (d^expert − d^π)(s, a) φ(s, a), given the two occupancies."""
    gap = _with_axes("expert", expert, "S, A") - learner
    return (gap[..., None] * _with_axes("features", features, "S, A or 1, d")).sum(axis=(0, 1))


def maxent_irl(
    mdp: ArrayMDP, features: Array, expert: Array, horizon: int, step_size: float, iterations: int
) -> Iterator[tuple[Array, Array]]:
    """Yield each w_t and its policies, from w_0 = 0, given the `expert`'s occupancy.

    π_t is the soft-optimal policy for w_t, and w_{t+1} = w_t + η (E_expert φ − E_{π_t} φ), where E
    is the mean over steps. The answer is the `mixture` of the π_t. The occupancy is a sum over
    steps, so multiply one that is their average by H.
    """
    weights = mdp.rewards.__array_namespace__().zeros(np.shape(features)[-1:])
    for _ in range(iterations):
        _, policies = soft_value_iteration(with_linear_reward(mdp, features, weights), horizon)
        yield weights, policies
        gradient = feature_matching_gradient(features, expert, occupancy(mdp, policies))
        weights = weights + step_size * gradient / expert.sum()


def mixture(mdp: ArrayMDP, each: Sequence[Array]) -> Array:
    """π̄_h(a|s) ∝ Σ_t P_h^{π_t}(s, a), given `each` π_t: the visits of uniform(π_0, …, π_{T−1}).

    That draws one π_t for a whole episode, so its features are the mean of theirs. A plain mean of
    the π_t(a|s) would not give that. Where no π_t goes, the last one stands.
    """
    visits: Array = sum(visits_by_step(mdp, policies) for policies in each)
    xp, masses = visits.__array_namespace__(), visits.sum(axis=-1, keepdims=True)
    return xp.where(masses > 0, visits / xp.where(masses > 0, masses, 1), each[-1])


# 5. Soft value iteration (Ziebart, Bagnell and Dey, 2010), or the dynamic logit (Rust, 1987)


def soft_policy_evaluation(mdp: ArrayMDP, policies: Array) -> Array:
    """Return V_0 of any `policies`, by V_h(s) = E_{a ~ π_h} [Q_h(s, a) − log π_h(a|s)]."""
    xp = mdp.rewards.__array_namespace__()
    values = xp.zeros(len(mdp.rewards)) + mdp.final_values
    for policy in _with_axes("policies", policies, "H, S, A")[::-1]:
        entropy = -state_values(policy, xp.log(xp.where(policy > 0, policy, 1)))
        values = state_values(policy, q_values(mdp, values)) + xp.where(mdp.terminal, 0, entropy)
    return values


def soft_choice(q: Array, terminal: Array = False) -> tuple[Array, Array]:
    """Return the logsum V(s) = log Σ_a exp Q(s, a), and π = softmax Q.

    This π maximises E_π [Q − log π], and V is that maximum. A terminal state has no choice to make,
    and so earns no entropy.
    """
    xp = q.__array_namespace__()
    best = q.max(axis=-1)
    odds = xp.exp(q - best[:, None])  # Relative to the best action, so nothing overflows.
    total = odds.sum(axis=-1)
    return xp.where(terminal, best, best + xp.log(total)), odds / total[:, None]


def soft_backup(mdp: ArrayMDP, values: Array) -> tuple[Array, Array]:
    """From V_{h+1}, return V_h and π_h."""
    return soft_choice(q_values(mdp, values), mdp.terminal)


def soft_value_iteration(mdp: ArrayMDP, horizon: int) -> tuple[Array, Array]:
    """Back up from V_H, and return V_0 and the `policies`, of shapes (S,) and (H, S, A).

    They maximise E Σ_h γ^h (r(s_h, a_h) − log π_h(a_h|s_h)) + γ^H V_H(s_H).
    """
    xp = mdp.rewards.__array_namespace__()
    values, policies = xp.zeros(len(mdp.rewards)) + mdp.final_values, []
    for _ in range(horizon):
        values, policy = soft_backup(mdp, values)
        policies.append(policy)
    return values, xp.stack(policies[::-1])


def log_likelihood(policies: Array, counts: Array) -> Array:
    """Σ counts · log π, given how often each choice was seen. Rust (1987) maximises this in w."""
    xp = policies.__array_namespace__()
    return (counts * xp.log(xp.where(counts > 0, policies, 1))).sum()


def soft_derivatives(policy: Array, masses: Array, q_gradients: Array) -> tuple[Array, Array]:
    """From ∇Q_h = φ + γ P ∇V_{h+1}, return ∇V_h = E_π ∇Q_h, and Σ_s masses(s) Cov_π(∇Q_h).

    The gradients are in w, and ∇Q has the shape (..., S, A, d). With the masses γ^h P_h(s), the
    covariances add up over h to the Hessian of E_μ V_0, which gives the standard errors.
    """
    xp = policy.__array_namespace__()
    means = (policy[..., None] * q_gradients).sum(axis=-2)
    centred = q_gradients - means[..., None, :]
    weighted = (masses[..., None] * policy)[..., None] * centred
    return means, xp.einsum("...sai,...saj->...ij", weighted, centred)


def _with_axes(name: str, given: Any, axes: str) -> Array:
    """With an axis too few, broadcasting would often give numbers, and wrong ones."""
    first = given[0] if isinstance(given, list) else given
    array = getattr(first, "__array_namespace__", lambda: np)().asarray(given)
    if array.ndim != len(axes.split(",")):
        found = f"has shape {array.shape}" if array.ndim else f"is a {type(given).__name__}"
        raise InputError(f"{name} {found}; the equations take an array of shape ({axes}).")
    return array


def arrays_of(mdp: MDP) -> ArrayMDP:
    """Return an `MDP` with a row for every state and action, available or not."""
    if mdp.varies and mdp.horizon != 1:
        raise InputError(
            "These equations have one P and one r, and this MDP has them for each step. Take "
            "arrays_of(mdp.at(step)), and apply the backups one step at a time."
        )
    pairs, n_rows = mdp.pairs, mdp.n_states * mdp.n_actions
    rows = pairs.states * np.int64(mdp.n_actions) + np.maximum(pairs.actions, 0)
    moves = mdp.transitions_at(0).tocoo()
    matrix = sparse.csr_array((moves.data, (rows[moves.row], moves.col)), (n_rows, mdp.n_states))
    rewards = pairs.to_grid(mdp.ruling_out(mdp.rewards_at(0), 0), -np.inf)
    start = mdp.start_distribution()
    return ArrayMDP(matrix, rewards, mdp.discount, start, mdp.terminal, mdp.values_at_end)
