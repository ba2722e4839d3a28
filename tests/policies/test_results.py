"""Every result of acting, cloning and bandits has `save`, `table` and `summary`."""

import numpy as np
import pytest

import ulterior as ul
from ulterior import bandits, learn

LOG = bandits.Log.of(["a", "b"] * 20, [1, 0, 0, 1] * 10, [0.5] * 40, {"reward": np.arange(40.0)})
RESULTS = {
    "Episodes": lambda: learn.collect_episodes("CartPole-v1", lambda _: 0, 3, seed=0),
    "Evaluation": lambda: learn.evaluate("CartPole-v1", lambda _: 0, 3, seed=0),
    "Training": lambda: learn.train("FrozenLake-v1", steps=10, seed=0),
    "ExactTraining": lambda: learn.train_exactly(ul.MDP([[[1], [1]]], [[0, 1]], discount=0.9)),
    "Cloning": lambda: ul.behavior_cloning(["wet", "dry"], ["bus", "walk"]),
    "Aggregation": lambda: ul.imitate.DAgger("FrozenLake-v1", seed=0).result,
    "Log": lambda: LOG,
    "OffPolicyValue": lambda: bandits.evaluate(LOG, "uniform"),
    "LearnedPolicy": lambda: bandits.learn_policy(LOG),
    "Simulation": lambda: bandits.simulate(ul.UCB(2), [0.1, 0.9], 20, n_seeds=3, seed=0),
    "LinUCB": lambda: bandits.LinUCB(2),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_says_the_same_once_saved(kind, tmp_path):
    result = RESULTS[kind]()
    result.save(tmp_path / "result")
    again = ul.load(tmp_path / "result")
    assert (type(again).__name__, again.summary()) == (kind, result.summary())
    np.testing.assert_equal(again.table(), result.table())
    assert list(again.to_frame()) == list(result.table())


def test_episodes_with_tuple_observations_are_saved_whole(tmp_path):
    played = learn.collect_episodes("Blackjack-v1", lambda _: 1, 5, seed=0)
    played.save(tmp_path / "played")
    again = ul.load(tmp_path / "played")
    for part in ("observations", "last_observations", "actions", "rewards"):
        assert getattr(again, part).tolist() == getattr(played, part).tolist()
    # Whoever always draws another card goes bust.
    assert again.table()["return"].tolist() == [-1] * 5
    assert again.table()["terminated"].all()


def test_a_feature_never_hides_a_logs_own_column():
    table = LOG.table()
    assert table["reward"].tolist() == [1, 0, 0, 1] * 10
    assert table["reward (context)"].tolist() == list(range(40))
