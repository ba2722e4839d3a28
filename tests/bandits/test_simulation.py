"""The simulator: its agreement with live use, closed forms, and the growth of regret."""

import numpy as np
import pytest
from scipy import stats

import ulterior as ul
from ulterior import bandits
from ulterior.bandits import UCB, BanditProblem, ExploreThenCommit, simulate
from ulterior.bandits.online import runs
from ulterior.bandits.online.rules import new_streams

MEANS = [0.3, 0.5, 0.45]


@pytest.mark.parametrize("delay", [0, 7])
@pytest.mark.parametrize(
    "bandit",
    [ExploreThenCommit(3, 400), UCB(3, 400), UCB(3), bandits.KLUCB(3), bandits.ThompsonSampling(3)],
    ids=repr,
)
def test_the_compiled_loop_makes_the_choices_of_live_use(bandit, delay, monkeypatch):
    monkeypatch.setattr(runs, "_SCORES_PER_CALL", 200)  # So that each run stops and resumes.
    rounds, streams = np.arange(1, 401), new_streams(0, 3, 2)
    schedule = runs.Schedule(BanditProblem.of_means(MEANS), rounds, delay, streams)
    compiled, live = (play(bandit, schedule, "") for play in (runs.play_compiled, runs.play_live))
    np.testing.assert_array_equal(compiled.pulls, live.pulls)
    np.testing.assert_allclose(compiled.regret, live.regret, atol=1e-9)


@pytest.mark.parametrize(("kind", "exponent"), [(ExploreThenCommit, 2 / 3), (UCB, 1 / 2)])
def test_worst_case_regret_grows_at_the_rate_of_the_theory(kind, exponent):
    def regret(horizon, gap):
        means = [0.5 + gap / 2, 0.5 - gap / 2]
        result = simulate(kind(2, horizon), means, horizon, n_seeds=20, seed=0)
        return result[kind.__name__].mean[-1]

    horizons = [1_000, 10_000, 100_000]
    worst = [max(regret(T, gap) for gap in np.geomspace(0.004, 1, 13)) for T in horizons]
    slope = np.polyfit(np.log(horizons), np.log(worst), 1)[0]
    assert slope == pytest.approx(exponent, abs=0.06)


def test_bands_cover_the_closed_form_regret_of_explore_then_commit():
    wins = np.arange(11)
    worse, better = stats.binom(10, 0.4), stats.binom(10, 0.6)
    mistake = worse.pmf(wins) @ (better.cdf(wins - 1) + better.pmf(wins) / 2)
    truth, bandit = 0.2 * (10 + 80 * mistake), ExploreThenCommit(2, n_explore=10)
    results = [simulate(bandit, [0.4, 0.6], 100, n_seeds=200, seed=seed) for seed in range(300)]
    low, high = np.transpose([result["ExploreThenCommit"].interval_at(-1) for result in results])
    assert results[0]["ExploreThenCommit"].band[:, -1].tolist() == [low[0], high[0]]
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.95, abs=0.035)


def test_the_thread_count_does_not_change_the_result(monkeypatch):
    def regret(threads):
        monkeypatch.setenv("ULTERIOR_THREADS", threads)
        return simulate(UCB(3), MEANS, 20_000, n_seeds=40, seed=0)["UCB"].regret

    np.testing.assert_array_equal(regret("1"), regret("3"))


def test_regret_is_in_the_units_of_the_rewards():
    problem = BanditProblem.of_rewards({"a": [10, 30], "b": [60]}, reward_range=(0, 100))
    bandit = ExploreThenCommit(["a", "b"], n_explore=5, reward_range=(0, 100))
    np.testing.assert_allclose(simulate(bandit, problem, 50)["ExploreThenCommit"].mean[-1], 5 * 40)
    assert bandit.pending == []


def test_contexts_help_where_they_decide_the_best_arm():
    contexts = np.random.default_rng(0).normal(size=(200, 2))
    problem = BanditProblem.of_classes(contexts, np.where(contexts[:, 0] > 0, "yes", "no"))
    rivals = [UCB(problem.arms), bandits.LinUCB(problem.arms)]
    result = simulate(rivals, problem, 500, n_seeds=3, seed=0)
    assert result["LinUCB"].mean[-1] < 50 < 200 < result["UCB"].mean[-1]


def test_a_simulation_is_saved_whole(tmp_path):
    result = simulate([UCB(3), UCB(3, 100)], MEANS, 100, n_seeds=5, seed=0)
    result.save(tmp_path / "regret.ul")
    assert ul.load(tmp_path / "regret.ul").as_json() == result.as_json()
    assert list(result.curves) == ["UCB 1", "UCB 2"]


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ([0.1, 0.2], {}, "one for each of 3 arms"),
        ([0.1, 0.2, 1.5], {}, "outside the range"),
        ({"a": 0.1, "b": 0.2, "c": 0.3}, {}, "there is no arm 'a'"),
        (MEANS, {"n_seeds": 10**12}, "GB of memory"),
    ],
)
def test_a_bad_simulation_is_refused(problem, options, message):
    with pytest.raises(ul.UlteriorError, match=message):
        simulate(UCB(3), problem, 100, **options)
