"""Weights and counted transitions by one likelihood, against a plain version of it."""

from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import logsumexp
from worlds import differences

import ulterior as ul
from benchmarks.coverage import steps
from benchmarks.coverage.__main__ import judged, outcomes
from benchmarks.irl.counted import scattered, simulated
from ulterior import analyse
from ulterior.core.errors import ConvergenceWarning
from ulterior.imitate.maxent import counterfactuals
from ulterior.plan import equations
from ulterior.plan.soft import finite as sweeps_finite
from ulterior.plan.soft import stationary as sweeps_stationary

S, A = 3, 2


class Plain:
    """The joint log-likelihood in the weights and free logits, by the definition."""

    def __init__(self, horizon, ending, seed=0):
        rng, self.horizon = np.random.default_rng(seed), horizon
        chances = rng.dirichlet(np.full(S + ending, 6.0), (S, A))
        self.features = rng.normal(size=(S, A, 2)) * 0.6
        self.moves, self.choices = np.zeros(chances.shape), np.zeros((horizon or 1, S, A))
        policy, episodes = np.exp(self.log_policy(np.array([1.5, -1.0]), chances)[0]), []
        for _ in range(150):
            states, actions = [rng.integers(S)], []
            while len(actions) < (horizon or (99 if ending else 8)) and states[-1] < S:
                time, state = len(actions) * bool(horizon), states[-1]
                actions.append(action := rng.choice(A, p=policy[time, state]))
                states.append(rng.choice(S + ending, p=chances[state, action]))
                self.choices[time, state, action] += 1
                # Where an episode stops anyway, a log of ended episodes cannot show an end.
                self.moves[state, action, states[-1]] += not (ending and time + 1 == horizon)
            episodes.append((states[: len(actions) + (not ending)], actions))
        self.log = ul.Demonstrations(
            *zip(*episodes, strict=True), episodes="ended" if ending else None
        )
        self.mdp = ul.count_mdp(self.log, discount=0.8, horizon=horizon)
        self.start = np.append([0, 0], np.log(self.moves[..., 1:] / self.moves[..., :1]))

    def log_policy(self, weights, chances):
        arrays = equations.ArrayMDP(chances[..., :S], self.features @ weights, 0.8)
        values, policies = equations.soft_value_iteration(arrays, self.horizon or 130)
        return np.log(policies[: self.horizon or 1]), values

    def log_chances(self, at):
        logits = np.pad(at[2:].reshape(S, A, -1), ((0, 0), (0, 0), (1, 0)))
        return logits - logsumexp(logits, axis=2, keepdims=True)

    def terms(self, at):
        logs = self.log_chances(at)
        return np.append(self.log_policy(at[:2], np.exp(logs))[0], logs)

    @property
    def counts(self):
        return np.append(self.choices, self.moves)

    def __call__(self, at):
        return self.counts @ self.terms(at)

    def top(self):
        at = minimize(lambda at: -self(at), self.start, jac="3-point", options={"gtol": 1e-6}).x
        bread = np.linalg.inv(-differences(lambda x: differences(self, x, 1e-4), at, 1e-4))
        slopes = differences(self.terms, at)
        return at, bread @ (slopes * self.counts) @ slopes.T @ bread


@pytest.mark.parametrize(("horizon", "ending"), [(None, 0), (None, 1), (6, 0), (6, 1)])
def test_weights_transitions_and_errors_are_those_of_the_joint_likelihood(horizon, ending):
    plain = Plain(horizon, ending)
    fit, (at, covariance) = ul.maxent_irl(plain.mdp, plain.features, plain.log), plain.top()
    np.testing.assert_allclose(fit.weights, at[:2], atol=1e-4)
    np.testing.assert_allclose(fit.std_errors, np.sqrt(covariance.diagonal()[:2]), rtol=0.01)
    chances = np.exp(plain.log_chances(at))[..., :S].reshape(-1, S)
    np.testing.assert_allclose(fit.mdp.pair_transitions.toarray(), chances, atol=1e-4)
    counted = np.sum(plain.moves * plain.log_chances(plain.start))
    assert fit.log_likelihood == pytest.approx(plain(at) - counted, abs=1e-4)
    fall = counted - np.sum(plain.moves * plain.log_chances(at))
    assert fit.transition_test.fall == pytest.approx(fall, abs=2e-3)

    def values(at):
        return [
            plain.log_policy(at[:2] * scale, np.exp(plain.log_chances(at)))[1]
            for scale in (1, [2, 1])
        ]

    found = analyse.what_if(fit, scale={"x0": 2}).places
    slopes = differences(lambda at: np.array(values(at)), at)
    reaches = 1.96 * np.sqrt(np.einsum("iws,ij,jws->ws", slopes, covariance, slopes))
    for when, value, reach in zip(("before", "after"), values(at), reaches, strict=True):
        np.testing.assert_allclose(found[f"value_{when}"], value, atol=1e-3)
        np.testing.assert_allclose(found[f"value_{when}_high_95"] - value, reach, rtol=0.05)


@pytest.mark.parametrize(
    "setting", [name for name in steps.TRIALS if name.endswith("00 steps")][:4]
)
def test_intervals_cover_and_weights_are_unbiased(setting):
    for name, values in outcomes(steps.TRIALS[setting], 150).items():
        assert judged(name, values)[1], (name, judged(name, values))


def test_every_question_carries_the_uncertainty():
    found = outcomes(steps.TRIALS["counted, questions, 8 states"], 40)
    covered, rejected = (
        np.mean([found[name] for name in found if name.endswith(kind)])
        for kind in ("covers", "rejects")
    )
    assert 0.9 < covered < 0.99
    assert rejected < 0.09


@pytest.fixture(scope="module")
def place():
    return steps.world(40)


@pytest.fixture(scope="module")
def log(place):
    return steps.with_groups(
        place.log(np.random.default_rng(0), 200), groups={"half": np.arange(200) % 2}
    )


@pytest.fixture(scope="module")
def fit(place, log):
    return place.fit(log, counted=True)


def test_a_refit_or_a_saved_fit_starts_again_from_the_counts(fit, place, log, tmp_path):
    fit.save(tmp_path / "fit")
    for again in (fit.refit(), ul.load(tmp_path / "fit").refit()):
        np.testing.assert_allclose(again.weights, fit.weights, atol=1e-4)
        np.testing.assert_allclose(again.std_errors, fit.std_errors, rtol=0.01)
    counted = place.counted(log).pair_transitions.data
    np.testing.assert_array_equal(fit.mdp.as_counted().pair_transitions.data, counted)


def test_a_checkpoint_goes_on_with_the_transitions_too(fit, place, log, tmp_path):
    with pytest.warns(ConvergenceWarning):
        stopped = place.fit(log, True, max_iterations=14, checkpoint=tmp_path / "file")
    assert ul.load(tmp_path / "file").later.trace[-1] == stopped.trace[-1]
    resumed = place.fit(log, True, checkpoint=tmp_path / "file")
    assert stopped.trace[-1] in resumed.trace
    np.testing.assert_allclose(resumed.weights, fit.weights, atol=1e-4)


def test_a_long_horizon_held_in_pieces_gives_the_same_fit(monkeypatch):
    plain = Plain(6, 0)
    whole = ul.maxent_irl(plain.mdp, plain.features, plain.log)
    monkeypatch.setattr(sweeps_finite, "SEGMENT_BYTES", 700)
    monkeypatch.setattr(sweeps_finite, "_MOST_BYTES_WHOLE", 0)
    pieces = ul.maxent_irl(plain.mdp, plain.features, plain.log)
    np.testing.assert_allclose(pieces.weights, whole.weights, atol=1e-7)
    np.testing.assert_allclose(pieces.std_errors, whole.std_errors, rtol=1e-4)


def test_sampling_weights_of_any_scale_give_one_answer(place, log):
    factors = np.random.default_rng(0).uniform(1, 3, 200)
    small, large = (
        place.fit(steps.with_groups(log, sampling_weights=factors * scale), True)
        for scale in (1, 500)
    )
    np.testing.assert_allclose(large.weights, small.weights, atol=1e-6)
    np.testing.assert_allclose(large.std_errors, small.std_errors, rtol=0.01)


def test_groups_and_classes_share_one_fit_of_the_transitions(fit):
    halves = analyse.by_group(fit, "half", vary="switch")
    assert halves.weights[0] == pytest.approx(fit.weights[0], abs=0.2 * fit.std_errors[0])
    assert halves.std_errors[0] == pytest.approx(fit.std_errors[0], rel=0.05)
    found = outcomes(steps.TRIALS["counted, classes"], 8)
    assert np.mean(list(found.values())) > 0.8


def test_a_missing_feature_shows_in_the_test_of_the_transitions():
    place = steps.world(40)
    features = np.dstack([place.features, np.random.default_rng(1).normal(size=(40, 2))])
    expert = ul.soft_value_iteration(place.mdp.replace(rewards=features @ [2, -0.5, 1])).policy
    log = ul.simulate(place.mdp, expert, 200, steps=25, seed=0)
    right, wrong = (
        ul.maxent_irl(place.counted(log), each, log) for each in (features, place.features)
    )
    assert wrong.transition_test.p_value < 0.001 < 0.05 < right.transition_test.p_value
    assert "lacks a feature" in wrong.summary()


def test_thin_counts_widen_the_errors_by_the_bias_that_they_leave():
    found = outcomes(steps.TRIALS["thinly counted, 500 states, 10,000 steps"], 20)
    assert np.mean(found["weight of reward covers"]) >= 0.9


def test_a_neural_reward_fits_the_transitions_too(fit, place, log):
    pytest.importorskip("jax")
    found = ul.imitate.neural_irl(place.counted(log), place.features, log, hidden=(), l2=0, seed=0)
    slope = found.reward([1, 0]) - found.reward([0, 0])
    assert slope == pytest.approx(fit.weights[0], abs=0.5 * fit.std_errors[0])


@pytest.mark.parametrize(
    "options", [{"estimator": "matching"}, {"solver": "gradient"}, {"errors": "outer-product"}]
)
def test_what_cannot_allow_for_the_counts_is_refused(place, log, options):
    with pytest.raises(ul.InputError, match="counted"):
        place.fit(log, True, **options)


def test_counted_and_given_transitions_are_not_compared(fit, place, log):
    with pytest.raises(ul.InputError, match="which transitions they count"):
        analyse.compare([fit, place.fit(log)])
    assert analyse.likelihood_ratio(fit.refit(mdp=fit.mdp.replace(discount=0)), fit).p_value < 1e-6
    with pytest.raises(ul.InputError, match="other steps"):
        analyse.bootstrap(fit.refit(log.select(range(100))))


def test_a_file_that_took_its_counts_as_exact_opens_says_so_and_can_be_fitted_again():
    old = ul.load(Path(__file__).with_name("counted_as_exact.ul"))  # Written by release 0.1.0.
    assert "too small" in old.summary().replace("\n", " ")
    with pytest.raises(ul.InputError, match="as exact"):
        analyse.what_if(old)
    new = old.refit()
    assert new.std_errors[0] > old.std_errors[0]
    assert analyse.what_if(new).finding() == "Nothing changes."


def test_errors_on_a_model_that_is_solved_by_iteration_are_those_of_exact_solves(monkeypatch):
    mdp, features, log = simulated(scattered(1600), 2, None)
    log = steps.with_groups(log, groups={"half": np.arange(len(log)) % 2})
    unseen = np.bincount(2 * log.states + log.actions, minlength=3200) == 0
    counted = ul.count_mdp(
        log, discount=0.95, partial=sparse.diags_array(1.0 * unseen) @ mdp.pair_transitions
    )
    monkeypatch.setattr(counterfactuals, "_ERROR_MOVES", 3)

    def errors():
        fit = ul.maxent_irl(counted, features, log)
        found = analyse.what_if(fit, scale={"x0": 2})
        reach = (found["high_95"] - found["change"])[0]
        return [*fit.std_errors, *analyse.by_group(fit, "half", "x0").std_errors, reach]

    followed = errors()
    monkeypatch.setattr(sweeps_stationary, "_SHARE_OF_CHANGE", 1e-12)
    np.testing.assert_allclose(followed, errors(), rtol=0.02)


def test_a_myopic_fits_long_run_totals_allow_for_the_counts():
    place, held = steps.world(8, 0.0), []
    stays = ul.occupancy(place.mdp, place.solution.policy, "average", steps=4000)
    truth = np.sum(stays * place.features[..., 0])
    for seed in range(60):
        found = analyse.what_if(place.fit(place.log(np.random.default_rng(seed), 200), True))
        held.append(found["before_low_95"][3] < truth < found["before_high_95"][3])
    assert np.mean(held) >= 0.9


def test_rows_that_a_what_if_leaves_alone_keep_their_error(fit):
    copied = fit.mdp.pair_transitions.toarray().reshape(40, 2, 40)
    found = analyse.what_if(fit, transitions=copied)
    np.testing.assert_allclose(found["high_95"], 0, atol=1e-5)
    np.testing.assert_allclose(found["after_high_95"], found["before_high_95"], rtol=1e-5)
