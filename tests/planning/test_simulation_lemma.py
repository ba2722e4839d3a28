"""The simulation lemma, against dense linear algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulterior as ul
from ulterior.core.errors import InputError
from ulterior.learn import simulation_lemma

seeds = st.integers(0, 2**32)


def two_models(seed):
    """Transitions (S, A, S), a copy with errors, and a policy (S, A)."""
    rng = np.random.default_rng(seed)
    n_states, n_actions = rng.integers(2, 7), rng.integers(1, 4)
    true, other = rng.dirichlet(np.full(n_states, 0.3), (2, n_states, n_actions))
    share = rng.choice([0, 1e-3, 0.2, 1])
    return true, true + share * (other - true), rng.dirichlet(np.ones(n_actions), n_states), rng


@given(seeds, st.sampled_from([0.0, 0.5, 0.99]))
def test_the_textbook_statement(seed, discount):
    true, model, policy, rng = two_models(seed)
    rewards = rng.random(policy.shape)
    rewards.flat[:2] = 0, 1
    inverses = [
        np.linalg.inv(np.eye(len(true)) - discount * np.einsum("sa,sat->st", policy, transitions))
        for transitions in (true, model)
    ]
    real, believed = (inverse @ (policy * rewards).sum(axis=1) for inverse in inverses)
    shares = (1 - discount) * inverses[0][0, :, None] * policy
    mdps = (ul.MDP(transitions, rewards, discount=discount) for transitions in (true, model))
    lemma = simulation_lemma(*mdps, policy, start=0)
    assert lemma.difference == pytest.approx(believed[0] - real[0], abs=1e-9)
    terms = discount / (1 - discount) * shares * ((model - true) @ believed)
    np.testing.assert_allclose(lemma.terms, terms, rtol=0, atol=1e-9)
    distance = (shares * np.abs(model - true).sum(axis=2)).sum()
    assert lemma.bound == pytest.approx(discount / (1 - discount) ** 2 * distance, abs=1e-9)


@settings(max_examples=150)
@given(
    seeds,
    st.sampled_from([(0.5, None), (0.99, None), (1, 1), (1, 7), (0.8, 4)]),
    st.booleans(),
    st.sampled_from([0, 0.5]),
    st.sampled_from([0, -100]),
)
def test_the_identity_holds_and_the_bound_is_never_broken(seed, timing, ends, reward_error, offset):
    true, model, policy, rng = two_models(seed)
    rewards = offset + 5 * rng.normal(size=(2, *policy.shape))
    rewards[1] = rewards[0] + reward_error * (rewards[1] - rewards[0])
    rewards[:, 0] = rewards[:, 0, :1]
    options = {"discount": timing[0], "horizon": timing[1], "terminal": [0] * ends}
    true, model = ul.MDP(true, rewards[0], **options), ul.MDP(model, rewards[1], **options)
    for followed in policy, ul.solve(model).policy:
        lemma = simulation_lemma(true, model, followed)
        assert lemma.identity == pytest.approx(lemma.difference, abs=1e-9)
        assert abs(lemma.difference) <= lemma.tight_bound + 1e-9
        assert lemma.tight_bound <= lemma.bound + 1e-9


def test_total_reward_has_the_identity_and_the_tight_bound():
    true, model = (
        ul.MDP([[[1 - leaving, leaving]], [[0, 1]]], [-1, 0], discount=1, terminal=1)
        for leaving in (0.1, 0.2)
    )
    lemma = simulation_lemma(true, model, [0, 0], start=0)
    assert [lemma.difference, lemma.identity, lemma.tight_bound] == pytest.approx([5, 5, 5])
    assert lemma.bound == np.inf


def test_a_model_may_lack_pairs_that_the_policy_never_takes():
    transitions = np.array([[[0.5, 0.5], [1, 0]], [[0, 1], [1, 0]]])
    true = ul.MDP(transitions, [1, 0], discount=0.5)
    transitions[0] = [1, 0], [0, 0]
    model = ul.MDP(transitions, [1, 0], discount=0.5)
    assert simulation_lemma(true, model, [0, 0], start=0).identity == pytest.approx(2 - 4 / 3)
    with pytest.raises(InputError, match="unavailable in state 0"):
        simulation_lemma(true, model, [1, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"discount": 0.5}, "discount"),
        ({"states": "ab"}, "same states"),
        ({"terminal": 1}, "terminal"),
    ],
)
def test_models_that_cannot_be_compared(change, message):
    true, model = (ul.MDP([[[0, 1]]] * 2, **{"discount": 0.9} | extra) for extra in ({}, change))
    with pytest.raises(InputError, match=message):
        simulation_lemma(true, model, [0, 0])
