"""Standard errors, on simulated experts."""

import numpy as np
import pytest
from worlds import expert, grid

import ulterior as ul

TRUE = np.array([0.6, -0.4, 0.3])
FEATURES = np.random.default_rng(0).normal(size=(16, 3))
MDP = ul.MDP(grid(4, slip=0.5), horizon=8, start=np.full(16, 1 / 16))
POLICY = expert(MDP, FEATURES, TRUE)
both_estimators = pytest.mark.parametrize("estimator", ["likelihood", "matching"])


def lists(shown):
    return [e.states for e in shown], [e.actions for e in shown]


def coverage(fit_with_seed, repeats=300):
    intervals = np.array([fit_with_seed(seed).intervals() for seed in range(repeats)])
    return np.mean((intervals[..., 0] < TRUE) & (intervals[..., 1] > TRUE))


@pytest.mark.parametrize(
    "options",
    [{}, {"errors": "outer-product"}, {"errors": "robust"}, {"estimator": "matching"}],
    ids=str,
)
def test_intervals_cover_at_their_stated_rate_under_noisy_dynamics(options):
    def fit(seed):
        return ul.maxent_irl(MDP, FEATURES, ul.simulate(MDP, POLICY, 400, seed=seed), **options)

    assert 0.925 < coverage(fit) < 0.975


def test_hessian_errors_for_matching_cover_too_little_and_say_so():
    def fit(seed):
        shown = ul.simulate(MDP, POLICY, 400, seed=seed)
        return ul.maxent_irl(MDP, FEATURES, shown, estimator="matching", errors="hessian")

    assert coverage(fit, 100) < 0.85
    assert "not valid with matching" in fit(0).summary()


def test_intervals_cover_when_episodes_are_sampled_by_what_happened_in_them():
    def fit(seed):
        shown = ul.simulate(MDP, POLICY, 1500, seed=seed)
        chances = np.where(FEATURES[shown.states[shown.steps == 7], 0] > 0, 0.15, 0.6)
        kept = np.random.default_rng(seed).random(1500) < chances
        sample = ul.Demonstrations(*lists(shown.select(kept)), sampling_weights=1 / chances[kept])
        return ul.maxent_irl(MDP, FEATURES, sample)

    assert 0.92 < coverage(fit, 200) < 0.98


def test_intervals_cover_for_unordered_draws():
    masses = ul.occupancy(MDP, POLICY, "average").ravel()

    def fit(seed):
        drawn = np.random.default_rng(seed).choice(64, 3000, p=masses)
        return ul.maxent_irl(MDP, FEATURES, ul.Demonstrations.unordered(*np.divmod(drawn, 4)))

    assert 0.92 < coverage(fit, 200) < 0.98


@pytest.mark.parametrize(
    "options",
    [{}, {"errors": "outer-product"}, {"errors": "robust"}, {"estimator": "matching"}],
    ids=str,
)
def test_frequency_weights_are_the_same_as_repeating_episodes(options):
    shown, copies = ul.simulate(MDP, POLICY, 120, seed=0), np.arange(120) % 4
    weighted = ul.Demonstrations(*lists(shown), frequency_weights=copies)
    first, second = (
        ul.maxent_irl(MDP, FEATURES, data, **options)
        for data in (weighted, shown.select(np.repeat(np.arange(120), copies)))
    )
    np.testing.assert_allclose(first.weights, second.weights, atol=1e-9)
    np.testing.assert_allclose(first.intervals(), second.intervals(), atol=1e-6)
    assert first.log_likelihood == pytest.approx(second.log_likelihood)


@both_estimators
def test_clustering_copies_together_undoes_their_false_precision(estimator):
    shown, owners = ul.simulate(MDP, POLICY, 200, seed=0), np.arange(600) // 3
    copied = ul.Demonstrations(*lists(shown.select(owners)), groups={"person": owners})
    once = ul.maxent_irl(MDP, FEATURES, shown, estimator=estimator, errors="robust")
    clustered = ul.maxent_irl(MDP, FEATURES, copied, estimator=estimator, cluster="person")
    np.testing.assert_allclose(clustered.std_errors, once.std_errors, rtol=1e-5)
    assert "robust, by person (200 of them)" in clustered.summary()
    with pytest.raises(ul.InputError, match="Did you mean 'person'"):
        ul.maxent_irl(MDP, FEATURES, copied, cluster="persons")


def test_fixing_a_weight_at_its_estimate_leaves_the_others_and_narrows_their_errors():
    shown = ul.simulate(MDP, POLICY, 200, seed=0)
    free = ul.maxent_irl(MDP, FEATURES, shown)
    held = ul.maxent_irl(MDP, FEATURES, shown, fixed={"x2": free.weights[2]})
    np.testing.assert_allclose(held.weights, free.weights, atol=1e-8)
    conditional = np.linalg.inv(np.linalg.inv(free.covariance)[:2, :2])
    np.testing.assert_allclose(held.std_errors[:2], np.sqrt(conditional.diagonal()), rtol=1e-4)
    assert np.isnan(held.std_errors[2])
