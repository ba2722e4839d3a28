"""The reduction to reward-sensitive classification, its oracles, and LinUCB."""

import itertools

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import ulterior as ul
from ulterior import bandits
from ulterior.bandits import ContextualExploreThenCommit, EpsilonGreedy, LinearOracle, LinUCB, Log

THRESHOLDS = [lambda x, cut=cut: int(x[0] > cut) for cut in (-1.0, -0.5, 0.0, 0.5, 1.0)]


class Spy:
    """An oracle that keeps what it is handed, and always prefers arm 1."""

    def __init__(self):
        self.calls, self.batches = [], []

    def fit(self, vectors):
        self.calls.append(vectors)
        return self

    def scores(self, contexts):
        self.batches.append(len(contexts))
        return np.tile([0.0, 1.0, 0.0], (len(contexts), 1))


def play_sign(bandit, rounds, seed=0):
    """Arm 1 pays where the first feature is positive, and arm 0 elsewhere."""
    rewards = []
    for context in np.random.default_rng(seed).normal(size=(rounds, 2)):
        arm = bandit.choose(context)
        rewards.append(float(arm == (context[0] > 0)))
        bandit.update(arm, rewards[-1])
    return rewards


def test_the_importance_weighted_vector_is_unbiased_by_enumeration():
    means, chances = np.array([0.1, 0.5, 0.9]), np.array([0.001, 0.299, 0.7])
    arms, rewards = np.array(list(itertools.product(range(3), (0, 1)))).T
    vectors = Log.of(arms, rewards, chances[arms]).reward_vectors().dense()
    outcome_chances = chances[arms] * np.where(rewards, means[arms], 1 - means[arms])
    np.testing.assert_allclose(outcome_chances @ vectors, means, rtol=1e-12)


def test_the_vectors_of_a_live_bandit_are_unbiased():
    rng, means = np.random.default_rng(0), np.array([0.2, 0.5, 0.8])
    bandit = EpsilonGreedy(3, epsilon=0.3, log=True, seed=0)
    for context, draw in zip(rng.normal(size=(20_000, 1)), rng.random(20_000), strict=True):
        arm = bandit.choose(context)
        bandit.update(arm, draw < means[arm])
    vectors = bandit.log().reward_vectors().dense()
    assert (np.abs(vectors.mean(axis=0) - means) < 3.5 * vectors.std(axis=0) / 20_000**0.5).all()


def test_explore_then_commit_calls_the_oracle_once_on_the_random_rounds():
    bandit = ContextualExploreThenCommit(3, n_explore=30, oracle=(spy := Spy()), log=True, seed=0)
    play_sign(bandit, 80)
    log, (vectors,) = bandit.log(), spy.calls
    np.testing.assert_allclose(log.propensities, [1 / 3] * 30 + [1] * 50)
    np.testing.assert_allclose(
        vectors.dense(), (3 * log.rewards[:, None] * np.eye(3)[log.actions])[:30]
    )
    np.testing.assert_array_equal(vectors.contexts, log.contexts[:30])
    assert set(log.actions[30:]) == {1}


def test_epsilon_greedy_weights_each_reward_by_the_chance_its_arm_had():
    bandit = EpsilonGreedy(3, epsilon=0.3, oracle=(spy := Spy()), refit_every=1, log=True, seed=0)
    play_sign(bandit, 1000)
    log = bandit.log()
    assert len(spy.calls) == 999
    np.testing.assert_allclose(log.propensities[1:], np.where(log.actions == 1, 0.8, 0.1)[1:])
    np.testing.assert_allclose(np.bincount(log.actions) / 1000, [0.1, 0.8, 0.1], atol=0.04)
    np.testing.assert_allclose(spy.calls[-1].dense(), log.reward_vectors().dense()[:-1])


def test_a_falling_epsilon_follows_its_formula():
    bandit = EpsilonGreedy(3, epsilon=None, oracle=Spy(), log=True, seed=0)
    play_sign(bandit, 300)
    log, epsilon = bandit.log(), np.minimum(1, np.cbrt(3 / np.arange(1, 301)))
    np.testing.assert_allclose(log.propensities, epsilon / 3 + (1 - epsilon) * (log.actions == 1))


def test_a_batch_asks_the_classifier_once():
    bandit = EpsilonGreedy(3, oracle=(spy := Spy()), seed=0)
    play_sign(bandit, 1)
    bandit.choose_many(np.arange(1000.0).reshape(500, 2))
    assert spy.batches == [500]


def test_an_arm_added_after_the_commitment_competes_on_equal_terms():
    bandit = ContextualExploreThenCommit(2, n_explore=600, oracle=DecisionTreeClassifier(), seed=0)
    for rounds in (700, 700):
        for _ in range(rounds):
            arm = bandit.choose([0.0])
            bandit.update(arm, [0.6, 0.1, 0.9][arm])
        if len(bandit.arms) == 2:
            bandit.add_arm(2)
    assert bandit.choose([0.0]) == 2


@pytest.mark.parametrize(
    "oracle",
    [
        None,
        LinearOracle(),
        THRESHOLDS,
        LogisticRegression(),
        Ridge(),
        KNeighborsClassifier(),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ],
    ids=["default", "tuned", "list", "classifier", "regressor", "unweighted", "pipeline"],
)
def test_every_kind_of_oracle_learns(oracle):
    greedy = EpsilonGreedy(2, oracle=oracle, seed=0)
    committing = ContextualExploreThenCommit(2, n_explore=200, oracle=oracle, seed=0)
    assert np.mean(play_sign(greedy, 300)[200:]) > 0.8
    assert np.mean(play_sign(committing, 300)[200:]) > 0.85


def test_a_bandit_with_an_estimator_resumes_identically(tmp_path):
    bandit = EpsilonGreedy(2, oracle=ExtraTreeClassifier(max_depth=2), seed=0)
    play_sign(bandit, 100)
    bandit.save(tmp_path / "bandit.ul")
    with pytest.raises(ul.InputError, match="with_oracle"):
        ul.load(tmp_path / "bandit.ul").choose([0.0, 0.0])
    resumed = ul.load(tmp_path / "bandit.ul").with_oracle(ExtraTreeClassifier(max_depth=2))
    assert play_sign(resumed, 100, seed=1) == play_sign(bandit, 100, seed=1)


@pytest.fixture
def vectors():
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(200, 3)), rng.integers(2, size=200)
    return Log.of(actions, rng.random(200), rng.uniform(0.1, 1, 200), contexts).reward_vectors()


def test_the_search_finds_the_best_policy_in_its_list(vectors):
    pairs = list(zip(vectors.contexts, vectors.dense(), strict=True))
    totals = [sum(vector[policy(x)] for x, vector in pairs) for policy in THRESHOLDS]
    found = bandits.PolicySearch(THRESHOLDS).fit(vectors)
    np.testing.assert_allclose(found.totals, totals)
    assert found.policy is THRESHOLDS[np.argmax(totals)]


def test_the_built_in_oracle_solves_its_normal_equations(vectors):
    design = np.column_stack([vectors.contexts, np.ones(200)])
    for arm, found in enumerate(LinearOracle(ridge=2.0).fit(vectors).coefficients):
        gram = 2 * np.eye(4) + design.T * (vectors.weights * (vectors.actions == arm)) @ design
        np.testing.assert_allclose(found, np.linalg.solve(gram, design.T @ vectors.dense()[:, arm]))


def test_the_tuned_oracle_ignores_the_units_of_features(vectors):
    other = vectors._replace(contexts=vectors.contexts * [1e-6, 1, 1e6] + [0, 1e4, 0])
    scores = [LinearOracle().fit(given).scores(given.contexts) for given in (vectors, other)]
    np.testing.assert_allclose(*scores, atol=1e-8)


def test_linucb_choices_follow_the_formula():
    rng, bandit = np.random.default_rng(0), LinUCB(3, alpha=0.6, ridge=2.0, seed=0)
    grams, sums = np.tile(2 * np.eye(5), (3, 1, 1)), np.zeros((3, 5))
    for context in rng.normal(size=(500, 4)) * (rng.random((500, 4)) < 0.7):
        x = np.append(context, 1)
        solved = np.linalg.inv(grams) @ x
        bounds = (sums * solved).sum(axis=1) + 0.6 * np.sqrt(solved @ x)
        arm = bandit.choose(context)
        assert bounds[arm] >= bounds.max() - 1e-9
        bandit.update(arm, reward := float(rng.logistic() < context[arm]))
        grams[arm] += np.outer(x, x)
        sums[arm] += (reward - 0.5) * x


@pytest.mark.parametrize(("kind", "least"), [(LinUCB, 0.90), (EpsilonGreedy, 0.70)])
def test_mean_reward_on_digits(kind, least):
    images, classes = load_digits(return_X_y=True)
    rng, bandit, total = np.random.default_rng(0), kind(10, seed=0), 0
    for row in np.concatenate([rng.permutation(len(classes)) for _ in range(3)]):
        arm = bandit.choose(images[row] / 16)
        bandit.update(arm, arm == classes[row])
        total += arm == classes[row]
    assert total / (3 * len(classes)) >= least
