"""The profile of the discount, against fits that each begin from scratch."""

import numpy as np
import pytest

import ulterior as ul
from benchmarks.shapes import models
from ulterior import analyse
from ulterior.plan import chains


def fit_of(shape):
    policy = ul.soft_value_iteration(shape.mdp).policy
    shown = ul.simulate(shape.mdp, policy, shape.episodes, steps=shape.steps, seed=0)
    shown = shown.replace(groups={"half": (shown.episode_of % 2, ul.model.Labels(2))})
    return ul.maxent_irl(shape.mdp, shape.features, shown)


def assert_as_from_scratch(fit, rows):
    profile = analyse.profile_discount(fit)
    again = [fit.discounted(at, errors="none").log_likelihood for at in profile["discount"][rows]]
    np.testing.assert_allclose(profile["log_likelihood"][rows], again, rtol=1e-8)
    return profile


def test_going_on_from_a_neighbour_finds_no_lesser_maximum():
    # On this chain, the weights at 0.999 lead to a poor maximum at 0.9999.
    assert_as_from_scratch(fit_of(models.chain(0.1)), slice(-6, None))


def test_the_interval_ends_where_a_fit_from_scratch_meets_the_cutoff():
    profile = assert_as_from_scratch(fit := fit_of(models.hub(0.003)), slice(None))
    ends = [fit.discounted(end).log_likelihood for end in profile.interval]
    assert ends == pytest.approx([profile.cutoff] * 2)


def test_a_population_has_a_profile_too():
    fit = analyse.by_group(fit_of(models.tiny(1)), "half", "x0")
    profile = assert_as_from_scratch(fit, [0, -1])
    assert fit.discounted(profile.interval[0]).log_likelihood == pytest.approx(profile.cutoff)


def test_states_that_mostly_stay_put_do_not_stall_the_iterative_solver(monkeypatch):
    mdp = models.hub(0.02).mdp.replace(discount=0.999)
    stays = 1 - np.logspace(-6, -0.1, mdp.n_states)
    policy = np.column_stack([1 - stays, stays]).ravel()
    monkeypatch.setattr(chains, "sparse_factors", lambda _: pytest.fail("It was factored."))
    (system := chains.ChainSystem(mdp)).set_policy(policy)
    values = system.solve(rewards := np.random.default_rng(0).normal(size=mdp.n_states))
    backed_up = rewards + 0.999 * (chains.chain_of(mdp, policy) @ values)
    np.testing.assert_allclose(values, backed_up, atol=1e-9)
