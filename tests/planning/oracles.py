"""Answers found without any of the package's solvers, and random models to ask about."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st
from scipy import optimize, sparse

import ulterior as ul

ALMOST_ONE = 1 - Fraction(1, 10**40)
"""At this discount, values are totals to 30 places, and (1 − discount) × values are averages."""


def exact_values(mdp, chosen, discount):
    """A deterministic policy's values, by Gauss-Jordan elimination in fractions."""
    chain = mdp.pair_transitions[chosen].toarray()
    rows = [
        [(i == j) - discount * Fraction(p) for j, p in enumerate(row)] + [Fraction(reward)]
        for i, (row, reward) in enumerate(zip(chain, mdp.pair_rewards[chosen], strict=True))
    ]
    rows = np.array(rows, object)
    for i in range(len(rows)):
        rows[i] /= rows[i, i]
        for j in set(range(len(rows))) - {i}:
            rows[j] -= rows[j, i] * rows[i]
    return rows[:, -1]


def exact_q(mdp, values, discount):
    fractions = np.vectorize(Fraction, otypes=[object])
    ahead = fractions(mdp.pair_transitions.toarray()) @ values
    return fractions(mdp.pair_rewards) + discount * ahead


def exact_optimum(mdp, discount):
    """The optimal values, by policy iteration in fractions."""
    chosen = mdp.pairs.offsets[:-1].copy()
    while True:
        values = exact_values(mdp, chosen, discount)
        better = np.flatnonzero(exact_q(mdp, values, discount) > values[mdp.pairs.states])
        if not len(better):
            return values
        chosen[mdp.pairs.states[better]] = better


def distance(values, exact):
    return max(abs(Fraction(value) - truth) for value, truth in zip(values, exact, strict=True))


def linear_program(mdp):
    """The least V with V(s) ≥ r(s, a) + discount × E V(next state) for every pair."""
    n_pairs = len(mdp.pairs)
    own = sparse.csr_array((np.ones(n_pairs), (np.arange(n_pairs), mdp.pairs.states)))
    constraints = mdp.discount * mdp.pair_transitions - own
    result = optimize.linprog(
        np.ones(mdp.n_states), constraints, -mdp.pair_rewards, bounds=(None, None)
    )
    assert result.success
    return result.x


def plain_values(mdp, chosen):
    """A deterministic policy's values, by SciPy's direct solver."""
    system = sparse.eye_array(mdp.n_states) - mdp.discount * mdp.pair_transitions[chosen]
    return sparse.linalg.spsolve(system.tocsc(), mdp.pair_rewards[chosen])


@st.composite
def small_mdps(draw, discounts=(0.0, 0.5, 0.9, 0.999), rewards=(-3, -1, 0, 0, 0.1, 1, 250)):
    """Models full of ties, loops, traps and missing actions. Probabilities are exact eighths."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_states, n_actions = rng.integers(1, 7), rng.integers(1, 4)
    transitions = np.zeros((n_states, n_actions, n_states))
    for pair in np.ndindex(n_states, n_actions):
        successors = rng.integers(n_states, size=rng.choice([1, 1, 2, 4]))
        np.add.at(transitions[pair], rng.choice(successors, 8), 1 / 8)
    table = rng.choice(rewards, (n_states, n_actions)).astype(float)
    table[:, 1:][rng.random((n_states, n_actions - 1)) < 0.2] = -np.inf
    terminal = rng.random(n_states) < rng.choice([0, 0.3])
    table[terminal] = rng.integers(-5, 6, (terminal.sum(), 1))
    return ul.MDP(transitions, table, discount=draw(st.sampled_from(discounts)), terminal=terminal)


def from_moves(successors, probabilities, rewards, **options):
    """An MDP from each pair's K successors, of shape (S, A, K)."""
    n_states, n_actions, width = successors.shape
    entries = np.broadcast_to(probabilities, successors.shape).ravel().astype(float)
    rows = np.repeat(np.arange(n_states * n_actions), width)
    shape = n_states * n_actions, n_states
    return ul.MDP(
        sparse.csr_array((entries, (rows, successors.ravel())), shape), rewards, **options
    )


def slippery_moves(side):
    """On a square grid, the cell ahead and the two to the sides, for each cell and direction."""
    row, column = np.divmod(np.arange(side * side), side)
    cells = [
        np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        for down, right in [(-1, 0), (0, 1), (1, 0), (0, -1)]
    ]
    return np.transpose(cells)[:, (np.arange(4)[:, None] + [0, 1, 3]) % 4].copy()
