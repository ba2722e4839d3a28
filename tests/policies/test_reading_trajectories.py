"""Episodes come back from tables and from other tools' files as the environment gave them."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import ulterior as ul
from ulterior.imitate import Trajectories
from ulterior.io import read_trajectories

FIELDS = "observations", "last_observations", "lengths", "actions", "terminated"


def spaces_of(env):
    return env.observation_space, env.action_space


def assert_same(found, expected, fields=FIELDS):
    for name in fields:
        np.testing.assert_equal(list(getattr(found, name)), list(getattr(expected, name)), name)


@pytest.fixture(scope="module", params=["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def played(request):
    env = gym.make(request.param, max_episode_steps=18)
    policy = ul.model.make_policy(*spaces_of(env), "linear", seed=0)
    return ul.learn.collect_episodes(env, policy, 12, seed=0), spaces_of(env)


def logged(episodes, arrival):
    """A log as a Gymnasium loop writes it, with each arrival as a row or in `next_` columns."""
    rows = []
    for episode, length in enumerate(episodes.lengths):
        first = episodes.offsets[episode]
        seen = [*episodes.observations[first:][:length], episodes.last_observations[episode]]
        seen = [{f"x{at}": float(x) for at, x in enumerate(row)} for row in seen]
        for step in range(length):
            row = {"episode": episode, "step": step, **seen[step], "reward": "unread"}
            row["action"] = episodes.actions[first + step].item()
            row["terminated"] = step == length - 1 and bool(episodes.terminated[episode])
            row["truncated"] = step == length - 1 and not row["terminated"]
            if arrival == "columns":
                row |= {f"next_{name}": x for name, x in seen[step + 1].items()}
            rows.append(row)
        if arrival == "row":
            rows.append({"episode": episode, "step": length, **seen[-1]})
    return pd.DataFrame(rows)


@pytest.mark.parametrize("arrival", ["row", "columns"])
def test_a_log_gives_back_its_episodes(played, arrival, tmp_path):
    episodes, spaces = played
    frame = logged(episodes, arrival)
    shuffled = frame.sample(frac=1, random_state=0)[frame.columns[::-1]]
    shuffled.to_csv(tmp_path / "log.csv")
    shuffled.to_parquet(tmp_path / "log.parquet")
    flat = frame.drop(columns=["episode", "step"])
    for source in (shuffled, tmp_path / "log.csv", tmp_path / "log.parquet", flat):
        found = Trajectories.of(read_trajectories(source), *spaces)
        assert_same(found, episodes)
        assert found.names[:2] == ("x0", "x1")


LOG = {"episode": [1, 1, 1, 2, 2], "step": [0, 1, 2, 0, 1], "x": [0.0, 1, 2, 3, 4]}
ACTED = LOG | {"action": [0, 1, None, 1, None]}


def test_a_last_action_that_leads_nowhere_is_dropped():
    found = read_trajectories(LOG | {"action": [0, 1, 0, 1, 1], "done": [0, 0, 1, 0, 1]})
    assert (found.actions.ravel().tolist(), found.terminated) == ([0, 1, 1], None)
    assert (found.names, found.last_observations.ravel().tolist()) == (("x",), [2, 4])


def test_a_tables_whole_actions_are_cloned_as_discrete():
    clone = ul.behavior_cloning(read_trajectories(ACTED), policy="linear", holdout=0)
    assert clone.policy.act([0.0], greedy=True) == 0


def test_remarks_and_an_empty_column_of_endings_say_nothing():
    found = read_trajectories(ACTED | {"Remarks": ["fine"] * 5, "terminated": [np.nan] * 5})
    assert (found.names, found.terminated) == (("x",), None)


def test_the_step_may_be_observed_too():
    assert read_trajectories(LOG, ["step", "x"]).last_observations.tolist() == [[2, 2], [1, 4]]


def test_actions_are_optional():
    assert read_trajectories(LOG).actions is None
    found = read_trajectories(LOG | {"action_0": [None] * 5}, columns={"action": ""})
    assert (found.actions, found.names) == (None, ("x",))


def test_columns_are_chosen_and_renamed():
    log = {"run": ["a"] * 3, "t": [0.1, 0.05, 0.15], "who": ["me"] * 3, "fell": [0, 0, 1]}
    log |= {"q10": [1, 2, 3], "q2": [4, 5, 6], "v": [7, 8, 9], "u1": [1, 2, 3], "u0": [0, 0, 0]}
    columns = {"episode": "run", "step": "t", "terminated": "fell"}
    with pytest.warns(ul.UlteriorWarning, match="lacks the observation"):
        found = read_trajectories(log, ["v", "q*"], "u*", columns=columns)
    assert (found.names, found.terminated.tolist()) == (("v", "q2", "q10"), [True])
    assert found.observations.tolist() == [[8, 5, 2], [7, 4, 1]]
    assert found.actions.tolist() == [[0, 2], [0, 1]]


def test_columns_meet_a_dict_space_by_name():
    space = Dict({"place": Box(0, 9, (2,)), "door": Discrete(3)})
    table = {"place_0": [1, 2], "place_1": [3, 4], "door": [0, 2]}
    found = Trajectories.of(read_trajectories(table), space, Discrete(2))
    np.testing.assert_equal(found.last_observations[0], {"door": 2, "place": np.array([2, 4])})
    assert found.names == ("door", "place_0", "place_1")
    with pytest.raises(ul.InputError, match="after its key"):
        Trajectories.of(read_trajectories(table | {"other": [0, 0]}), space, Discrete(2))


@pytest.mark.parametrize(
    ("table", "said"),
    [
        (ACTED | {"step": [0, 1, 3, 0, 1]}, "row 2: the step after this one is missing"),
        (ACTED | {"step": [0, 1, 1, 0, 1]}, "step 1 twice"),
        (LOG | {"action": [0, None, 1, 1, None]}, "row 2: the action is blank"),
        (LOG | {"act0": [0] * 5, "act1": [0, 0, None, 0, 0]}, "row 3: the action is blank"),
        (ACTED | {"x": [0, 1, np.nan, 3, 4]}, "row 3: x is blank"),
        (LOG | {"episode": [1, 1, 1, 1, 2], "step": range(5)}, "row 5: this episode has one row"),
        (ACTED | {"terminated": [1, 0, 0, 0, 0]}, "row 1: the episode ends here"),
        (LOG | {"action": [0] * 5, "done": [0, 1, 0, 0, 0]}, "row 2: the episode ends here"),
        (ACTED | {"terminated": [0, 0, 2, 0, 0]}, "row 3: terminated is 2"),
        (ACTED | {"next_x": [1, 7, None, 4, None]}, "row 2: the next observation is not"),
        (ACTED | {"driver": ["a"] * 5}, "text in 'driver'"),
        ({"step": [0, 1, 0, 1], "x": [1, 2, 3, 4]}, "no column 'episode'"),
        ({"episode_id": [1, 1], "x": [1, 2]}, "episode=episode_id"),
        ({"episode": [1, 1], "action": [1, 2]}, "no observations"),
    ],
)
def test_a_fault_in_a_table_is_named(table, said):
    with pytest.raises(ul.InputError, match=said):
        read_trajectories({name: list(column) for name, column in table.items()})


def test_a_missing_tick_of_a_clock_is_not_bridged():
    log = {"time": [0, 0.05, 0.1, 0.2, 0.25], "x": LOG["x"]}
    with pytest.warns(ul.UlteriorWarning), pytest.raises(ul.InputError, match="row 3: the step"):
        read_trajectories(log, columns={"step": "time"})


def test_a_column_too_many_is_listed():
    with pytest.raises(ul.InputError, match="The columns read are x and seed"):
        Trajectories.of(read_trajectories(LOG | {"seed": [0] * 5}), Box(0, 9, (1,)), Discrete(2))


def test_saved_episodes_and_trajectories_are_read(played, tmp_path):
    episodes, spaces = played
    for saved in (episodes, Trajectories.of(episodes, *spaces)):
        saved.save(tmp_path / "saved")
        assert_same(read_trajectories(tmp_path / "saved"), episodes)
    with pytest.raises(ul.InputError, match="no columns to choose"):
        read_trajectories(tmp_path / "saved", ["x"])
    ul.Demonstrations([[0]], [[0]]).save(tmp_path / "saved")
    with pytest.raises(ul.InputError, match="holds a Demonstrations"):
        read_trajectories(tmp_path / "saved")


def as_dict(env):
    space = Dict(cart=Box(-9, 9, (2,)), pole=Box(-9, 9, (2,)))
    return gym.wrappers.TransformObservation(env, lambda x: {"pole": x[2:], "cart": x[:2]}, space)


@pytest.mark.filterwarnings("ignore:.*(is set to None|not serializable|env_spec)")
@pytest.mark.parametrize(
    ("name", "wrap"), [("CartPole-v1", None), ("Blackjack-v1", None), ("CartPole-v1", as_dict)]
)
def test_a_data_set_that_minari_wrote_is_read(name, wrap, tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make(name, max_episode_steps=12)
    env = minari.DataCollector(wrap(env) if wrap else env)
    env.action_space.seed(0)
    pairs, ends = [], []
    for episode in range(8):
        seen, taken, ended = [env.reset(seed=episode)[0]], [], [False]
        while not any(ended):
            taken.append(env.action_space.sample())
            observation, _, *ended, _ = env.step(taken[-1])
            seen.append(observation)
        pairs.append((seen, taken))
        ends.append(ended[0])
    dataset = env.create_dataset("made/random-v0")
    expected = Trajectories.of(pairs, *spaces_of(env))
    read = map(read_trajectories, ["made/random-v0", tmp_path / "made/random-v0", dataset])
    for source in (*read, dataset, list(dataset), dataset.iterate_episodes()):
        found = Trajectories.of(source, *spaces_of(env))
        assert_same(found, expected, FIELDS[:-1])
        assert found.terminated.tolist() == ends
    if not wrap:
        read_trajectories(dataset).save(tmp_path / "saved")
        assert ul.load(tmp_path / "saved").recipe().spec.max_episode_steps == 12


@pytest.mark.parametrize(
    ("file", "name", "sizes"),
    [
        ("cartpole_0_final", "CartPole-v1", (57, 26964)),
        ("pendulum_0_final", "Pendulum-v1", (56, 11200)),
    ],
)
def test_imitations_own_episodes_follow_the_environment(real_data, file, name, sizes):
    env = gym.make(name).unwrapped
    found = read_trajectories(real_data / "demonstrations" / f"{file}.npz")
    found = Trajectories.of(found, *spaces_of(env))
    assert ((len(found), len(found.actions)), found.terminated) == (sizes, None)
    for row, last in zip(found.offsets[1:] - 1, found.last_observations, strict=True):
        env.reset()
        x = found.observations[row]
        env.state = x if name == "CartPole-v1" else np.array([np.arctan2(x[1], x[0]), x[2]])
        np.testing.assert_allclose(env.step(found.actions[row])[0], last, atol=1e-5)


def test_imitations_episodes_are_cloned(real_data):
    shown = read_trajectories(real_data / "demonstrations/cartpole_0_final.npz").select(4)
    clone = ul.behavior_cloning(shown, policy="linear", env="CartPole-v1", seed=0)
    assert clone.by_episode
    assert clone.held_out_error < clone.baseline_error


def test_an_npz_needs_no_terminal(real_data):
    found = read_trajectories(real_data / "demonstrations/half_cheetah.npz")
    assert (found.lengths.tolist(), found.actions.shape) == ([1000] * 6, (6000, 6))


def test_a_folder_that_hugging_face_datasets_wrote_is_read():
    found = read_trajectories(Path(__file__).with_name("hugging_face"))
    assert (found.lengths.tolist(), found.actions.tolist()) == ([3, 1, 2], [0, 1, 1, 1, 0, 0])
    assert found.last_observations.tolist() == [[1.5, 1.75], [-2, -3], [1, 1]]
    assert found.terminated is None


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was opened.",)


def test_a_pickle_is_never_opened(tmp_path):
    trap = np.array([Trap()] * 3)
    np.savez(tmp_path / "infos.npz", obs=np.arange(5), acts=[0, 1, 1], indices=[1], infos=trap)
    assert read_trajectories(tmp_path / "infos.npz").observations.tolist() == [0, 2, 3]
    np.savez(tmp_path / "objects.npz", obs=trap)
    for name in ("old.pkl", "renamed.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    for name in ("objects.npz", "old.pkl", "renamed.npz"):
        with pytest.raises(ul.InputError, match="could run any code"):
            read_trajectories(tmp_path / name)


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"states": np.zeros(4)}, "no array 'obs'"),
        ({"obs": np.zeros(4), "acts": np.zeros(4), "indices": [2]}, "do not agree"),
        ({"obs": np.zeros(7), "acts": np.zeros(4), "indices": [3, 1]}, "do not agree"),
        ({"obs": np.zeros(4), "indices": [0.5]}, "must list"),
        ({"obs": np.zeros(4), "dones": [0, 1, 0, 1]}, "no 'indices'"),
        ({"obs": np.zeros(4), "terminals": [0, 1, 0, 1]}, "no 'indices'"),
        ({"obs": np.zeros(4), "actions": np.zeros(3)}, "'acts'"),
        ({"obs": np.zeros(4), "acts": np.zeros(2)}, "bad.npz: Episode 0 has 4 observations"),
    ],
)
def test_a_fault_in_an_npz_is_named(arrays, said, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ul.InputError, match=said):
        read_trajectories(tmp_path / "bad.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "bad.npz").read_bytes()[:100])
    for name in ("cut.npz", "absent.npz"):
        with pytest.raises(ul.InputError, match=f"Cannot read .*{name}"):
            read_trajectories(tmp_path / name)
