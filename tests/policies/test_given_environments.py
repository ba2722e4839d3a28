"""What is run is the environment that was given: its time limit, its arguments, its wrappers."""

import warnings

import gymnasium as gym
import pytest
from environments import OneState
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import ClipReward, TimeLimit

import ulterior as ul
from ulterior.learn import Recipe, collect_episodes, evaluate, ucbvi
from ulterior.learn.simulator import time_limit


class Endless(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


def lake(**options):
    return gym.make("FrozenLake-v1", is_slippery=False, **options)


def lakes(mode, **options):
    return gym.make_vec("FrozenLake-v1", 2, mode, is_slippery=False, **options)


def lengthened():
    (env := lake())._max_episode_steps = 150
    return env


LIMITS = {  # Action 0 never ends an episode of any of these.
    "registered": (lake, 100),
    "argument": (lambda: lake(max_episode_steps=150), 150),
    "attribute": (lengthened, 150),
    "shorter outside": (lambda: TimeLimit(lake(), 7), 7),
    "longer outside": (lambda: TimeLimit(lake(), 150), 100),
    "unregistered": (lambda: ClipReward(TimeLimit(Endless(), 10_050), 0, 1), 10_050),
    "made vector": (lambda: lakes("sync", max_episode_steps=150), 150),
    "wrapped copies": (
        lambda: lakes("sync", max_episode_steps=-1, wrappers=[lambda env: TimeLimit(env, 150)]),
        150,
    ),
    "built vector": (lambda: SyncVectorEnv([lambda: TimeLimit(Endless(), 10_050)]), 10_050),
    "processes": (lambda: AsyncVectorEnv([lengthened]), 150),
    "own vector": (lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=5), 5),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LIMITS)
def test_episodes_last_until_the_time_limit_however_it_is_set(name):
    make, limit = LIMITS[name]
    env = make()
    assert time_limit(env) == limit
    found = evaluate(env, lambda _: 0, 2, seed=0)
    env.close()
    assert (found.lengths.tolist(), found.n_cut) == ([limit] * 2, 0)


def test_a_limit_that_was_taken_off_is_not_put_back():
    found = evaluate(lakes("sync", max_episode_steps=-1), lambda _: 0, 2, seed=0)
    assert (found.lengths.tolist(), found.n_cut) == ([10_000] * 2, 2)


def test_copies_may_have_limits_of_their_own():
    envs = SyncVectorEnv([lake, lengthened])
    assert collect_episodes(envs, lambda _: 0, 2, seed=0).lengths.tolist() == [100, 150]


def test_exploration_plans_for_the_real_limit():
    assert ucbvi(TimeLimit(TimeLimit(Endless(), 4), 9), 5, seed=0).values[0] == 4
    with pytest.raises(ul.InputError, match="Give horizon=5"):
        ucbvi(OneState(), 5, horizon=8, seed=0)
    assert ucbvi(OneState, 20, horizon=5, seed=0).values[0] == 5


@pytest.fixture
def cloned(tmp_path, monkeypatch, cli):
    """Return a function that records a walk to the goal with Minari, and saves its clone."""
    import minari

    def clone(env, *options):
        env, way = minari.DataCollector(env), {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2}
        for episode in range(10):
            state, endings = env.reset(seed=episode)[0], []
            while not any(endings):
                state, _, *endings, _ = env.step(way[state])
        with warnings.catch_warnings(action="ignore"):
            env.create_dataset("lake-v0")
        cli("clone", "lake-v0", "--out", tmp_path / "clone", *options)
        return tmp_path / "clone"

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return clone


@pytest.mark.parametrize("options", [(), ("--env", "FrozenLake-v1")])
def test_a_minari_clone_is_evaluated_on_the_ice_that_it_was_shown(cloned, cli, options):
    def mean_return(*more):
        return cli("evaluate", file, "--greedy", "--json", *more).json["mean_return"]

    file = cloned(ClipReward(lake(render_mode="ansi"), 0.25, 1), *options)
    assert mean_return() == mean_return("gymnasium:FrozenLake-v1") == 5 * 0.25 + 1
    assert mean_return("--option", "max_episode_steps=2") == 2 * 0.25


@pytest.mark.parametrize(("given", "kept"), [(4, 4), (-1, None)])
def test_a_minari_clone_keeps_the_time_limit(cloned, given, kept):
    assert time_limit(ul.load(cloned(lake(max_episode_steps=given))).recipe()) == kept


class Doubled(gym.RewardWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.RewardWrapper.__init__(self, env)

    def reward(self, reward):
        return 2 * reward


def test_a_wrapper_of_ones_own_is_neither_imported_from_a_file_nor_left_off(cloned):
    clone = ul.load(cloned(Doubled(lake())))
    with pytest.raises(ul.InputError, match="Doubled, which a file cannot make again"):
        evaluate(clone.recipe, clone.policy)
    assert evaluate(Doubled(lake()), clone.policy, 2, greedy=True).mean == 2


def test_training_does_not_go_on_under_other_arguments():
    firm = Recipe("FrozenLake-v1", {"is_slippery": False})
    begun = ul.learn.train(firm, steps=200, seed=0)
    with pytest.raises(ul.InputError, match="is_slippery"):
        begun.resume("FrozenLake-v1", steps=200)
    assert begun.resume(firm, steps=200).recipe == firm


def test_only_a_policy_that_depends_on_time_need_take_the_step():
    class Timeless:
        def act(self, observation, greedy=False, seed=None):
            return int(observation[2] > 0)

    class Timed:
        def act(self, observation, step, greedy=False, seed=None):
            return step % 2

    class Forwarding:
        def act(self, observation, **options):
            return Timed().act(observation, **options)

    episodes = ul.learn.collect_episodes("CartPole-v1", Timeless(), 3, seed=0)
    assert episodes.actions.tolist() == (episodes.observations[:, 2] > 0).tolist()
    asked = ul.dagger("CartPole-v1", Timeless(), 20, rounds=1, policy="linear", seed=0).examples
    assert asked.actions.tolist() == (asked.observations[:, 2] > 0).tolist()
    for policy in (Timed(), Forwarding()):
        episodes = ul.learn.collect_episodes("CartPole-v1", policy, 3, seed=0)
        assert episodes.actions.tolist() == (episodes.times % 2).tolist()
