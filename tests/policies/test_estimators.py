"""Any scikit-learn estimator serves as a learner or an oracle, and follows the seed."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.feature_selection import SelectKBest, mutual_info_regression
from sklearn.linear_model import BayesianRidge, MultiTaskLasso, Ridge
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeRegressor

import ulterior as ul

RNG = np.random.default_rng(0)
SEEN, NOISE = RNG.normal(size=(60, 3)), RNG.normal(size=60)
LOG = ul.bandits.Log.of(np.arange(60) % 2, RNG.random(60), np.full(60, 0.5), SEEN)


@pytest.mark.parametrize(
    ("estimator", "width"),
    [
        (BayesianRidge(), 2),
        (make_pipeline(StandardScaler(), BayesianRidge()), 2),
        (GridSearchCV(BayesianRidge(), {"tol": [1e-3]}, cv=2), 2),
        (MultiTaskLasso(1e-6), 1),
    ],
)
def test_a_regressor_learns_an_action_of_any_width(estimator, width):
    actions = SEEN[:, :width] * [2.0, -1.0][:width]
    policy = ul.behavior_cloning(SEEN, actions, policy=estimator, holdout=0).policy
    np.testing.assert_allclose(policy.act(SEEN[7]), actions[7], atol=1e-3)


def searched(cv):
    return GridSearchCV(Ridge(), {"alpha": [1.0]}, cv=cv)


def scores(fitted):
    return fitted.best_score_


@pytest.mark.parametrize(
    ("estimator", "outcome"),
    [
        (searched(KFold(2, shuffle=True)), scores),
        (make_pipeline(searched(ShuffleSplit(2))), lambda fitted: scores(fitted[0])),
        (GridSearchCV(Pipeline([("m", Ridge())]), {"m": [ExtraTreeRegressor()]}, cv=2), scores),
        (
            make_pipeline(SelectKBest(mutual_info_regression, k=1), Ridge()),
            lambda fitted: fitted[0].score_func.keywords["random_state"],
        ),
    ],
)
def test_whatever_is_random_within_an_estimator_follows_the_seed(estimator, outcome):
    def cloned(seed):
        return ul.behavior_cloning(
            SEEN, NOISE, policy=estimator, holdout=0, seed=seed
        ).policy.fitted

    def learned(seed):
        return ul.bandits.learn_policy(LOG, estimator, holdout=0, seed=seed).classifier.models[0]

    before = repr(estimator)
    for fit in (cloned, learned):
        assert outcome(fit(1)) == outcome(fit(1)) != outcome(fit(2))
    assert repr(estimator) == before


def test_a_seed_of_the_users_own_is_kept():
    estimator = searched(KFold(2, shuffle=True, random_state=5))
    clone = ul.behavior_cloning(SEEN, NOISE, policy=estimator, holdout=0, seed=1)
    assert clone.policy.fitted.cv.random_state == 5


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Ridge, r"Ridge\(\)|is <class"),
        (KMeans(2), "no scikit-learn classifier"),
        (StandardScaler(), "no scikit-learn classifier"),
        (KNeighborsRegressor(500), "KNeighborsRegressor cannot learn from"),
        (Ridge(alpha=-1), "Ridge cannot learn from"),
    ],
)
def test_an_estimator_that_cannot_serve_is_named(estimator, message):
    for call in (
        lambda: ul.behavior_cloning(SEEN, NOISE, policy=estimator),
        lambda: ul.bandits.learn_policy(LOG, estimator, holdout=0),
        lambda: ul.bandits.evaluate(LOG, "uniform", reward_model=estimator),
    ):
        with pytest.raises(ul.InputError, match=message):
            call()


def test_a_refusal_says_that_the_numbers_were_standardised():
    with pytest.raises(ul.InputError, match="standardised numbers: Negative"):
        ul.behavior_cloning(abs(SEEN), NOISE > 0, policy=MultinomialNB())
