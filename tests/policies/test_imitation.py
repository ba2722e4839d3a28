"""Cloning, DAgger and the neural reward."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from environments import balance
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from worlds import grid

import ulterior as ul
from ulterior import imitate, learn


@pytest.fixture(scope="module")
def shown():
    return learn.collect_episodes("CartPole-v1", balance, 5, seed=0)


def mean_return(policy):
    return learn.evaluate("CartPole-v1", policy, 10, greedy=True, seed=1).mean


def test_a_linear_clone_is_logistic_regression():
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(5000, 3)) * [1, 100, 0.01]
    taken = (seen @ [[1, 0, 0], [0, 0.01, 0], [0, 0, 50]] + rng.gumbel(size=(5000, 3))).argmax(
        axis=1
    )
    found, scaled = (
        ul.behavior_cloning(seen, taken, policy="linear", seed=0),
        seen / seen.std(axis=0),
    )
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(scaled, taken).predict_proba(scaled)
    np.testing.assert_allclose(found.policy.action_probabilities(seen), expected, atol=5e-3)
    entropy = -(expected * np.log(expected)).sum(axis=1).mean()
    assert found.held_out_loss == pytest.approx(entropy, abs=0.08)


def test_a_tabular_clone_holds_the_shares_under_the_users_labels():
    found = ul.behavior_cloning(["dry"] * 4000, ["walk"] * 3000 + ["bus"] * 1000, seed=0)
    assert found.policy.act("dry", greedy=True) == "walk"
    assert found.policy.action_probabilities(["dry"]).max() == pytest.approx(0.75, abs=1e-3)


@pytest.mark.parametrize("policy", ["linear", LinearRegression()], ids=["own", "scikit-learn"])
def test_continuous_actions_are_cloned(policy):
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(2000, 2))
    taken = seen @ [[2.0], [-1.0]] + 0.1 * rng.normal(size=(2000, 1))
    found = ul.behavior_cloning(seen, taken, policy=policy, seed=0)
    assert found.policy.act([1.0, 1.0], greedy=True) == pytest.approx([1.0], abs=0.02)
    assert found.held_out_error == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize("policy", ["neural", "linear", LogisticRegression(C=1e4)], ids=str)
def test_a_clone_balances_the_pole(shown, policy):
    found = ul.behavior_cloning(shown.observations, shown.actions, policy=policy, seed=0)
    assert mean_return(found.policy) >= 475


def test_a_minari_data_set_written_by_minari_is_cloned(tmp_path, monkeypatch, cli):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, seen = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=200)), []
    for episode in range(4):
        (observation, _), ended = env.reset(seed=episode), False
        while not ended:
            seen.append(observation)
            observation, _, *endings, _ = env.step(int(balance(observation)))
            ended = any(endings)
    with pytest.warns(UserWarning, match="is set to None"):
        env.create_dataset("cartpole/scripted-v0")
    examples = ul.io.read_minari("cartpole/scripted-v0")
    np.testing.assert_array_equal(examples.observations, seen)
    np.testing.assert_array_equal(examples.actions, balance(seen))
    options = ["--policy", "linear", "--json", "--out", tmp_path / "clone"]
    assert cli("clone", "cartpole/scripted-v0", *options).json["by_episode"]
    assert cli("evaluate", tmp_path / "clone", "--episodes", 5, "--json").json["mean_return"] >= 195


def test_a_table_is_cloned_from_the_command_line(shown, tmp_path, cli):
    columns = dict(zip("abcd", shown.observations.T, strict=True))
    table = columns | {"push": shown.actions, "episode": shown.episodes}
    ul.io.write_table(table, tmp_path / "log.csv")
    options = ["--observations", "a,b,c,d", "--actions", "push", "--policy", "linear", "--json"]
    found = cli("clone", tmp_path / "log.csv", *options, "--out", tmp_path / "clone").json
    rows = shown.observations, shown.actions
    same = ul.behavior_cloning(*rows, policy="linear", episodes=shown.episodes, seed=0)
    assert found["held_out_loss"] == pytest.approx(same.held_out_loss, rel=1e-4)
    assert mean_return(ul.load(tmp_path / "clone").policy) >= 475


def test_only_an_episodes_last_row_may_lack_its_action():
    log = {"episode": [1, 1, 2, 2], "state": ["a", "end", "b", "a"], "action": ["x", "", "y", "x"]}
    assert ul.io.read_examples(log).actions.tolist() == ["x", "y", "x"]
    with pytest.raises(ul.InputError, match="row 3: the action is blank"):
        ul.io.read_examples(log | {"action": ["x", "x", "", "x"]})


@pytest.mark.parametrize("batched", [False, True])
def test_dagger_learns_from_a_plain_function_within_its_labels(batched):
    asked = []

    def expert(observations):
        asked.append(len(np.atleast_2d(observations)))
        return balance(observations)

    found = ul.dagger("CartPole-v1", expert, 800, batched=batched, seed=0)
    assert (sum(asked), found.n_labels, max(asked) > 1) == (800, 800, batched)
    assert mean_return(found.policy) >= 475


def test_dagger_starts_from_demonstrations_and_takes_a_policy_as_its_expert(shown):
    earlier = shown.observations, shown.actions
    expert = ul.behavior_cloning(*earlier, policy="linear", seed=0).policy
    learner = DecisionTreeClassifier(random_state=0)
    found = ul.dagger(
        "CartPole-v1", expert, 400, demonstrations=earlier, policy=learner, greedy=True, seed=0
    )
    assert found.rounds[0].mean_return > 100
    assert mean_return(found.policy) >= 400


def test_a_person_can_stop_labelling_at_any_point(tmp_path):
    def session(name):
        return imitate.DAgger("CartPole-v1", checkpoint=tmp_path / name, policy="linear", seed=0)

    steady = session("steady")
    for _ in range(3):
        steady.tell(balance(steady.ask(50)))
        session("broken").ask(50)
        for count in (20, 30):
            resumed = session("broken")
            resumed.tell(balance(resumed.ask(50)[:count]))
    np.testing.assert_array_equal(session("broken").policy.parameters, steady.policy.parameters)


def test_labels_survive_an_expert_who_fails(tmp_path):
    asked = []

    def tiring(observation):
        if len(asked) == 130:
            raise KeyboardInterrupt
        asked.append(observation)
        return balance(observation)

    with pytest.raises(KeyboardInterrupt):
        ul.dagger("CartPole-v1", tiring, 800, policy="linear", checkpoint=tmp_path / "run", seed=0)
    assert ul.load(tmp_path / "run").n_labels == 130


def test_a_neural_reward_finds_what_a_linear_one_cannot():
    place = np.array(list(np.ndindex(7, 7)), float)
    mdp = ul.MDP(grid(7), horizon=12)
    true = mdp.replace(rewards=-np.abs(np.hypot(*(place - 3).T) - 2))
    best = ul.soft_value_iteration(true).policy
    seen, unseen = (ul.simulate(mdp, best, 500, seed=seed) for seed in (0, 1))
    found = imitate.neural_irl(mdp, place, seen, seed=0)
    linear = ul.analyse.check(ul.maxent_irl(mdp, place, seen), unseen).log_likelihood
    ideal = np.log(best.probabilities()[unseen.steps, unseen.states, unseen.actions]).sum()
    assert ideal - found.log_likelihood_of(unseen) < 0.1 * (ideal - linear)
    assert np.corrcoef(found.rewards[:, 0], true.rewards[:, 0])[0, 1] > 0.95


def test_a_neural_reward_is_carried_to_another_mdp_by_its_features_names():
    rng = np.random.default_rng(0)
    old, new = (ul.MDP(rng.dirichlet(np.ones(n), (n, 2)), discount=0.9) for n in (6, 4))
    features = {"a": rng.normal(size=(6, 2)), "b": rng.normal(size=(6, 2))}
    policy = ul.soft_value_iteration(old.replace(rewards=features["a"])).policy
    found = imitate.neural_irl(
        old, features, ul.simulate(old, policy, 50, steps=20, seed=0), seed=0
    )
    carried = found.carried_to(new, {name: features[name][2:] for name in "ba"})
    np.testing.assert_allclose(carried.rewards, found.rewards[2:], atol=1e-5)
    with pytest.raises(ul.InputError, match="Give the features that were fitted"):
        found.carried_to(new, {"a": features["a"][2:], "c": features["b"][2:]})


def test_a_table_answers_many_rows_among_many_actions():
    states, actions = np.repeat([3, 8], 3000), np.r_[np.arange(3000), np.full(3000, 7)]
    policy = ul.behavior_cloning(states, actions, holdout=0).policy
    assert policy.act_batch(np.full(2_000_000, 8), greedy=True).tolist() == [7] * 2_000_000
    np.testing.assert_allclose(policy.log_likelihood([3, 8], [5, 7]), [-np.log(3000), 0], atol=1e-5)
    assert np.mean(policy.act_batch(states, seed=0) == 7) == pytest.approx(0.5, abs=0.01)


def test_a_dagger_session_can_be_reported_before_its_first_round(tmp_path):
    session = imitate.DAgger("CartPole-v1", policy="linear", seed=0)
    ul.report.write_page(session.result, tmp_path / "page.html")
    assert "0 labels" in (tmp_path / "page.html").read_text("utf-8")


def test_a_neural_reward_from_a_file_without_its_data_says_why_it_cannot_be_refitted():
    old = ul.load(Path(__file__).parents[1] / "project/saved/version-1-extended/NeuralReward.ul")
    with pytest.raises(ul.InputError, match="holds no features or demonstrations"):
        old.refit()
