"""Learning and evaluating from logs."""

import math

import numpy as np
import pytest
from scipy import special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression

import ulterior as ul
from ulterior.bandits import EpsilonGreedy, Log, evaluate, learn_policy
from ulterior.core.intervals import upper_bound

METHODS = "importance_weighted", "self_normalized", "doubly_robust"


def draw_log(rng, n_rows, logger, means, features=None):
    """A simulated log. `logger` and `means` have a row for each of some equally likely contexts."""
    logger, means = np.atleast_2d(logger), np.atleast_2d(means)
    kinds = rng.integers(len(means), size=n_rows)
    actions = (rng.random((n_rows, 1)) > logger[kinds].cumsum(axis=1)[:, :-1]).sum(axis=1)
    rewards = rng.random(n_rows) < means[kinds, actions]
    contexts = (np.eye(len(means)) if features is None else features)[kinds]
    return Log.of(actions, rewards, logger[kinds, actions], contexts, arms=means.shape[1])


def intervals(value):
    return np.array([[getattr(value, name).low, getattr(value, name).high] for name in METHODS])


def assert_covers(values, truth):
    """Fails with a chance of 1% at most if the intervals cover at the rate of 95%."""
    ends = np.array([intervals(value) for value in values])
    covered = ((ends[..., 0] <= truth) & (truth <= ends[..., 1])).sum(axis=0)
    assert covered.min() >= stats.binom.ppf(0.01, len(values), 0.95)


def test_the_three_estimates_match_their_formulas():
    rng, policy = np.random.default_rng(0), np.array([0.1, 0.2, 0.7])
    actions, rewards = rng.choice(3, 500, p=[0.5, 0.3, 0.2]), rng.uniform(-2, 5, 500)
    propensities, model = np.array([0.5, 0.3, 0.2])[actions], rng.uniform(-2, 5, (500, 3))
    log = Log.of(actions, rewards, propensities, reward_range=(-2, 5))
    value, w = evaluate(log, policy, reward_model=model), policy[actions] / propensities
    errors = rewards - model[np.arange(500), actions]
    assert value.importance_weighted.value == pytest.approx(np.mean(w * rewards))
    assert value.self_normalized.value == pytest.approx(w @ rewards / w.sum())
    assert value.doubly_robust.value == pytest.approx(np.mean(model @ policy + w * errors))
    assert value.effective_sample_size == pytest.approx(w.sum() ** 2 / (w @ w))


SETTINGS = {  # The rows, the logger, the mean rewards and the policy.
    "well behaved": (1000, [0.5, 0.3, 0.2], [0.3, 0.5, 0.6], [0.2, 0.3, 0.5]),
    "few rows": (20, [0.5, 0.5], [0.3, 0.8], [0.0, 1.0]),
    "rare rewards": (1000, [0.5, 0.3, 0.2], [0.001, 0.002, 0.004], [0.2, 0.3, 0.5]),
    "tiny propensities": (1000, [0.899, 0.1, 0.001], [0.1, 0.2, 0.9], [0.4, 0.3, 0.3]),
    "both": (1000, [0.898, 0.1, 0.002], [0.002, 0.005, 0.05], [0.4, 0.3, 0.3]),
    "tiny in one context": (
        500,
        [[0.5, 0.5]] * 9 + [[0.9995, 0.0005]],
        [[0.1, 0.1]] * 9 + [[0.0, 1.0]],
        [0.0, 1.0],
    ),
    "tiny in one context of three arms": (
        500,
        [[0.4, 0.3, 0.3]] * 9 + [[0.5, 0.4995, 0.0005]],
        [[0.02, 0.02, 0.02]] * 9 + [[0.0, 0.0, 1.0]],
        [0.0, 0.0, 1.0],
    ),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_intervals_cover_at_their_stated_rate(setting):
    n_rows, logger, means, policy = SETTINGS[setting]
    rng, truth = np.random.default_rng(0), np.mean(np.atleast_2d(means) @ policy)
    logs = (draw_log(rng, n_rows, logger, means) for _ in range(300))
    assert_covers([evaluate(log, policy) for log in logs], truth)


@pytest.mark.parametrize("sharpness", [1, 4])
def test_intervals_cover_where_a_softmax_logger_shuns_the_rewarding_arms(sharpness):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2000, 3))
    logger, means = special.softmax(sharpness * scores, axis=1), special.expit(-3 * scores - 3)
    logs = (draw_log(rng, 1000, logger, means, scores) for _ in range(150))
    assert_covers([evaluate(log, "uniform") for log in logs], means.mean())


def test_without_an_assumption_intervals_cover_what_nothing_in_the_log_reveals():
    n_rows, logger, means, policy = SETTINGS["tiny in one context of three arms"]
    rng, blank = np.random.default_rng(0), np.empty((10, 0))
    logs = [draw_log(rng, n_rows, logger, means, blank) for _ in range(100)]
    assert "min_propensity" in evaluate(logs[0], policy).summary()
    assert_covers([evaluate(log, policy, min_propensity=0) for log in logs], 0.118)


@pytest.mark.parametrize("n_rows", [300, 3000, 30_000])
@pytest.mark.parametrize("policy", [[0.2, 0.3, 0.5], [0.0, 0.0, 1.0], [0.5, 0.3, 0.2]])
def test_intervals_on_well_behaved_logs_are_near_the_normal_width(n_rows, policy):
    log = draw_log(np.random.default_rng(0), n_rows, [0.5, 0.3, 0.2], [0.3, 0.5, 0.6])
    w, r = np.array(policy)[log.actions] / log.propensities, log.rewards
    means = np.bincount(log.actions, r) / np.bincount(log.actions)
    terms = [w * r, w * (r - w @ r / w.sum()) / w.mean(), w * (r - means[log.actions])]
    normal = 2 * 1.96 * np.std(terms, axis=1) / math.sqrt(n_rows)
    ratios = np.ptp(intervals(evaluate(log, policy)), axis=1) / normal
    assert 0.9 <= ratios.min() <= ratios.max() <= 1.5


@pytest.mark.parametrize(("ones", "n"), [(0, 20), (1, 10), (3, 1000), (19, 20), (500, 1000)])
def test_the_bound_for_coin_flips_is_clopper_and_pearsons(ones, n):
    exact = stats.beta.ppf(0.975, ones + 1, n - ones)
    assert upper_bound(1.0 * (np.arange(n) < ones), 1.0, 0.025) == pytest.approx(exact, rel=0.01)


def test_the_bound_is_the_quantile_of_the_randomly_weighted_mean():
    rng = np.random.default_rng(0)
    values = rng.lognormal(sigma=1.5, size=60)
    means = rng.dirichlet(np.ones(61), 100_000) @ np.append(values, 200)
    assert upper_bound(values, 200, 0.025) == pytest.approx(np.quantile(means, 0.975), rel=0.02)


def test_twenty_zero_rewards_leave_room_above_zero():
    ends = intervals(evaluate(Log.of([0, 1] * 10, [0] * 20, [0.5] * 20), "uniform"))
    assert (ends[:, 0] == 0).all()
    assert (ends[:, 1] >= 0.99 * (1 - 0.025 ** (1 / 20))).all()


def live_log(bandit, means, rounds, seed=0):
    for draw in np.random.default_rng(seed).random(rounds):
        arm = bandit.choose([1.0])
        bandit.update(arm, draw < means[arm])
    return bandit.log()


def test_a_ucb_log_gives_bounds_that_say_it_cannot_judge_another_policy():
    value = evaluate(live_log(ul.UCB(3, log=True, seed=0), [0.2, 0.5, 0.8], 2000), "uniform")
    assert not value.supported
    assert all(math.isnan(getattr(value, name).value) for name in METHODS)
    assert (intervals(value)[:, 0] < 0.5).all()
    assert (intervals(value)[:, 1] > 0.5).all()
    assert "could not have taken" in " ".join(value.summary().split())


def test_intervals_cover_on_the_logs_of_a_learning_bandit():
    logs = [live_log(EpsilonGreedy(2, log=True, seed=n), [0.4, 0.6], 400, n) for n in range(100)]
    assert_covers([evaluate(log, {0: 1.0}) for log in logs], 0.4)


def test_an_arm_that_the_log_never_shows():
    rows = ["a", "b"] * 50, [1, 0] * 50, [0.5] * 100
    with pytest.raises(ul.InputError, match="not among the log's arms"):
        evaluate(Log.of(*rows), {"c": 1.0})
    value = evaluate(Log.of(*rows, arms=["a", "b", "c"]), {"c": 1.0})
    assert not value.supported
    assert intervals(value).tolist() == [[0, 1]] * 3


@pytest.mark.parametrize(
    ("arm", "reward", "propensity", "message"),
    [
        (1, 1, 0, "Row 1 of the log: the propensity is 0"),
        (1, 1, 1.5, "Row 1 of the log: the propensity is 1.5"),
        (1, 1, math.nan, "the propensity is nan"),
        (1, math.nan, 0.5, "Row 1 of the log: the reward is nan"),
        (1, 2, 0.5, "outside the range"),
        (7, 1, 0.5, "no arm 7"),
    ],
)
def test_a_bad_row_is_an_error(arm, reward, propensity, message):
    with pytest.raises(ul.InputError, match=message):
        Log.of([0, arm], [0, reward], [0.5, propensity], arms=3)


def test_propensities_that_cannot_be_true_are_refused():
    with pytest.raises(ul.InputError, match="weights average 10"):
        evaluate(Log.of([0, 1] * 100, [0, 1] * 100, [0.05] * 200), "uniform")


def test_every_form_of_a_policy_gives_the_same_value():
    class Acting:
        def act(self, observation, *, step=None, greedy=False, seed=None):
            return 1

    log = draw_log(np.random.default_rng(0), 200, [0.5, 0.5], [0.3, 0.6])
    forms = [{1: 1.0}, [0, 1], np.tile([0, 1], (200, 1)), lambda context: 1, Acting()]
    assert len({evaluate(log, form) for form in forms}) == 1


def logistic_log(seed, n_rows=4000):
    """The logger favours arm 0, though the best arm is that of the largest feature."""
    rng, chances = np.random.default_rng(seed), np.array([0.7, 0.2, 0.1])
    contexts, actions = rng.normal(size=(n_rows, 3)), rng.choice(3, n_rows, p=chances)
    rewards = rng.random(n_rows) < special.expit(2 * contexts[np.arange(n_rows), actions])
    return Log.of(actions, rewards, chances[actions], contexts)


@pytest.mark.parametrize(
    "oracle",
    [None, LogisticRegression(), LinearRegression(), [np.argmin, np.argmax]],
    ids=["built in", "classifier", "regressor", "listed"],
)
def test_a_learned_policy_is_near_the_best_and_knows_its_value(oracle):
    policy, contexts = learn_policy(logistic_log(0), oracle), logistic_log(1, 20_000).contexts
    means = special.expit(2 * contexts)
    truth = np.mean((policy.action_probabilities(contexts) * means).sum(axis=1))
    assert truth > means.max(axis=1).mean() - 0.01
    assert policy.evaluation.doubly_robust.low < truth < policy.evaluation.doubly_robust.high
    assert policy.act([0, 3, 0]) == 1


@pytest.mark.parametrize("model", [None, LinearRegression()], ids=["built in", "estimator"])
def test_a_reward_model_narrows_the_interval(model):
    value = evaluate(logistic_log(0, 20_000), {2: 1.0}, reward_model=model)
    plain, normalized, robust = np.ptp(intervals(value), axis=1)
    assert robust < normalized < plain
    assert value.doubly_robust.low < 0.5 < value.doubly_robust.high


def test_the_order_of_rows_does_not_matter():
    log = logistic_log(0)
    assert learn_policy(log).as_json() == learn_policy(log.take(slice(None, None, -1))).as_json()


def test_a_saved_policy_is_judged_on_another_log_but_never_on_its_own(tmp_path):
    log, fresh = logistic_log(0), logistic_log(1)
    learn_policy(log).save(tmp_path / "policy.ul")
    policy = ul.load(tmp_path / "policy.ul").policy
    assert evaluate(fresh, policy) == evaluate(fresh, learn_policy(log))
    with pytest.raises(ul.InputError, match="this very log"):
        evaluate(log.take(slice(None, None, -1)), policy)


def test_the_open_bandit_logs_give_the_reference_estimates(real_data):
    columns = {"arm": "item_id", "reward": "click", "propensity": "propensity_score"}
    own, other = (
        evaluate(
            ul.io.read_bandit_log(real_data / "open_bandit" / name, columns=columns), "uniform"
        )
        for name in ("uniform.csv", "thompson.csv")
    )
    assert own.importance_weighted.value == pytest.approx(0.0038)
    assert other.importance_weighted.value == pytest.approx(0.00235964, abs=5e-9)
    assert other.self_normalized.value == pytest.approx(0.00233371, abs=5e-9)
    assert all(low < 0.0038 < high for low, high in intervals(other))
