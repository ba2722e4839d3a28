"""Whatever carries labels is matched by them, in bandits, cloning and policy gradients."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ulterior as ul
from ulterior.bandits import BanditProblem, LinUCB, Log, evaluate, learn_policy

FRAMES = [pd.DataFrame, pl.DataFrame, pa.table, dict]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(size=400), "noise": rng.normal(size=400)})
    rows["arm"] = rng.choice(["tea", "cake"], 400)
    return rows.assign(reward=1.0 * ((rows.arm == "tea") == (rows.age > 0)), propensity=0.5)


@pytest.fixture(scope="module")
def log(table):
    return Log.of(table.arm, table.reward, table.propensity, table[["age", "noise"]])


def shuffled(values):
    return values.sample(frac=1, random_state=0)


def taught(table):
    bandit = LinUCB(["tea", "cake"], alpha=0, log=True, seed=0)
    bandit.update_many(table.arm, shuffled(table.reward), shuffled(table[["age", "noise"]]))
    return bandit


@pytest.mark.parametrize("frame", FRAMES)
def test_a_batch_of_contexts_is_read_by_its_headers(table, log, frame):
    asked = frame({"note": ["x", "y"], "noise": [-2.0, 2.0], "age": [2.0, -2.0]})
    assert taught(table).choose_many(asked) == ["tea", "cake"]
    policy = learn_policy(log)
    assert [policy.arms[at] for at in policy.action_probabilities(asked).argmax(1)] == [
        "tea",
        "cake",
    ]


@pytest.mark.parametrize("row", [dict, pd.Series])
def test_one_context_is_read_by_its_names_also_after_saving(table, log, row, tmp_path):
    taught(table).save(tmp_path / "bandit")
    bandit, context = ul.load(tmp_path / "bandit"), row({"noise": -2.0, "age": 2.0})
    assert [bandit.choose(context), *bandit.choose_many([context])] == ["tea", "tea"]
    assert learn_policy(log).act(context) == bandit.choose([2.0, -2.0]) == "tea"
    kept = bandit.log(pending=0)
    assert kept.features == (("age", None), ("noise", None))
    assert kept.contexts.tolist() == [[2, -2]] * 3
    with pytest.raises(ul.InputError, match="lacks 'age'"):
        bandit.choose(row({"noise": 1.0, "Age ": 1.0}))


def test_a_logs_columns_are_matched_by_their_index(table, log):
    contexts = shuffled(table[["noise", "age"]])
    other = Log.of(
        table.arm, shuffled(table.reward), [0.5] * 400, contexts, feature_names=["age", "noise"]
    )
    assert (other.rewards == log.rewards).all()
    assert (other.contexts == log.contexts).all()
    with pytest.raises(ul.InputError, match="different indexes"):
        Log.of(table.arm[:10], table.reward[10:20], [0.5] * 10)


def test_a_target_and_a_reward_model_are_matched_to_the_arms(table, log):
    assert list(log.arms) == ["cake", "tea"]
    assert evaluate(log, pd.Series({"tea": 0.9, "cake": 0.1})) == evaluate(log, [0.1, 0.9])
    best = pd.DataFrame({"tea": 1.0 * (table.age > 0), "cake": 1.0 * (table.age <= 0)})
    for frame in (best, pl.DataFrame(best.to_dict("list"))):
        found = evaluate(log, frame, reward_model=frame)
        assert (found.self_normalized.value, found.doubly_robust.value) == (1, 1)


@pytest.mark.parametrize("means", [dict, pd.Series])
def test_means_are_matched_to_the_arms(means):
    given = means({"tea": 1.0, "cake": 0.0})
    found = ul.bandits.simulate(ul.UCB(["cake", "tea"]), given, 200, n_seeds=2, seed=0)
    assert found["UCB"].pulls[0].argmax() == 1
    problem = BanditProblem.of_means(pd.DataFrame([given]), [[0.0]], arms=["cake", "tea"])
    assert problem.means.tolist() == [[0, 1]]


def test_a_clone_matches_rows_by_index_and_columns_by_name(table):
    wanted = pd.Series(np.where(table.age > 0, "tea", "cake"))
    clone = ul.behavior_cloning(table[["age", "noise"]], shuffled(wanted), policy="linear", seed=0)
    assert clone.held_out_error < 0.1
    asked = pd.DataFrame({"noise": [-2.0, 2.0], "age": [2.0, -2.0]})
    assert clone.policy.act_batch(asked, greedy=True).tolist() == ["tea", "cake"]
    assert clone.policy.act(asked.iloc[0], greedy=True) == "tea"


def test_dagger_takes_a_sheet_of_labels_in_any_order():
    session = ul.imitate.DAgger("CartPole-v1", policy="linear", seed=0)
    sheet = shuffled(pd.DataFrame(session.ask(30)))
    labels = (1.0 * (sheet[2] > 0)).mask(sheet.index == 4)
    with pytest.raises(ul.InputError, match="no gaps"):
        session.tell(labels.dropna())
    session.tell(labels)
    learned = session.result.examples
    assert (len(learned), (learned.actions == (learned.observations[:, 2] > 0)).all()) == (29, True)


def test_observations_and_available_actions_are_matched_to_the_states():
    moves = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
    mdp = ul.MDP(moves, [[1, 0], [0, 1], [0, 1]], discount=0.5, states=["b", "c", "a"])
    seen = pd.DataFrame({"x": [1.0, -1.0, 2.0]}, index=["a", "b", "c"])
    found = [
        ul.learn.train_exactly(mdp, policy="linear", observations=each, tol=1e-3, seed=0).curve[-1]
        for each in (seen, seen.x, dict(seen.x), [[-1.0], [2.0], [1.0]])
    ]
    assert found == pytest.approx([found[-1]] * 4)
    offered = pd.DataFrame({"go": [True, False], "stay": [False, True]}, index=["b", "a"])
    plan = ul.learn.model_based_rl(
        lambda state, _: (state, 1.0), "ab", ["stay", "go"], 2, discount=0.5, available=offered
    )
    assert (plan.policy.act("a"), plan.policy.act("b")) == ("stay", "go")


def test_stated_probabilities_are_matched_to_the_arms_by_label():
    contexts, taken = np.linspace(-1, 1, 400)[:, None], ["tea", "cake"] * 200
    pays = [arm == "tea" for arm in taken]
    log = ul.bandits.Log.of(taken, pays, np.full(400, 0.5), contexts, arms=["tea", "cake"])

    class Framed:
        def action_probabilities(self, observations):
            return pd.DataFrame({"cake": 0.1, "tea": np.full(len(observations), 0.9)})

    shown = (["tea"] * 9 + ["cake"]) * 40
    clone = ul.behavior_cloning(contexts, shown, policy="linear", holdout=0).policy
    for policy in (Framed(), clone):
        value = ul.bandits.evaluate(log, policy).importance_weighted.value
        assert value == pytest.approx(0.9, abs=0.01)
