"""`from_gymnasium` gives the model of the environment that it was given, or refuses."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.spaces import Discrete

import ulterior as ul
from ulterior.learn import CombinationLock, Recipe


def lake(**options):
    return gym.make("FrozenLake-v1", **options)


def firm(**options):
    return lake(is_slippery=False, **options)


class Altered(gym.Wrapper):
    """Changes what `step` returns, and does not say how."""

    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        state, reward, ended, cut, info = self.env.step(action)
        return *self.change(state, reward, ended), cut, info


class Coin(gym.Env):
    """Publishes a fair coin, and tosses one that shows heads with probability `heads`."""

    observation_space, action_space = Discrete(2), Discrete(1)

    def __init__(self, heads=0.5, starts=(1.0, 0.0), salt=0):
        self.P = [[[(0.5, 0, 0.0, False), (0.5, 1, 1.0, False)]]] * 2
        self.heads, self.starts, self.dice = heads, starts, np.random.default_rng(salt)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return int(self.dice.random() < self.starts[1]), {}

    def step(self, action):
        self.time += 1
        shown = int(self.dice.random() < self.heads)
        return shown, float(shown), False, self.time == 7, {}


def test_a_cost_for_each_step_is_in_the_model():
    costly = wrappers.TransformReward(firm(), lambda reward: reward - 0.1)
    assert ul.solve(ul.from_gymnasium(costly, horizon=100)).values[0] == pytest.approx(1 - 0.6)
    assert ul.solve(ul.from_gymnasium(costly, horizon=100, check=False)).values[0] == 1


def test_a_plan_through_every_kind_of_wrapper_earns_its_value():
    env = wrappers.TransformAction(
        lake(), lambda action: (3, 2, 1)[action - 5], Discrete(3, start=5)
    )
    env = wrappers.TransformObservation(env, lambda s: 5 * s % 16 - 3, Discrete(16, start=-3))
    env = wrappers.TimeLimit(wrappers.TransformReward(env, lambda reward: 10 * reward + 0.1), 25)
    best = ul.solve(mdp := ul.from_gymnasium(env))
    earned = ul.learn.evaluate(env, best.policy, 1000, seed=0)
    assert mdp.horizon == 25
    assert earned.mean == pytest.approx(mdp.start @ best.values, abs=3 * earned.std_error)


def shaped_by_looking_inside():
    env = firm()
    return wrappers.TransformReward(env, lambda reward: reward + 0.01 * env.unwrapped.s)


def far_goal_doubled():
    rows = ["S" + "F" * 119, *["F" * 120] * 18, "F" * 119 + "G"]  # Beyond the time limit's reach.
    return Altered(lake(desc=rows), lambda s, r, end: (s, 2 * r, end))


class StartsAnywhere(FrozenLakeEnv):
    def reset(self, **arguments):
        super().reset(**arguments)
        self.s = int(self.np_random.integers(4))
        return self.s, {}


class Windy(gym.Wrapper):
    """At the start it often blows north. On slippery ice that changes only the odds."""

    def step(self, action):
        blown = self.unwrapped.s == 0 and action == 1 and self.np_random.random() < 0.4
        return self.env.step(3 if blown else action)


OTHERS = {
    "fickle passenger": (lambda: gym.make("Taxi-v4", fickle_passenger=True), "where the table has"),
    "sticky": (lambda: wrappers.StickyAction(lake(), 0.1), "where the table has"),
    "normalised": (lambda: wrappers.NormalizeReward(firm()), "reward"),
    "looks inside": (shaped_by_looking_inside, "reward"),
    "far goal": (far_goal_doubled, "reward 2 and the end"),
    "deep prize": (
        lambda: Altered(CombinationLock(30, 4, seed=0), lambda s, r, end: (s, 2 * r, end)),
        "state 29 gave state 30, reward 2",
    ),
    "more endings": (lambda: Altered(lake(), lambda s, r, end: (s, r, end or s == 13)), "the end"),
    "other starts": (StartsAnywhere, "its resets gave state"),
    "biased": (lambda: Coin(0.56), "where its probability is 0.5"),
    "windy": (lambda: Windy(lake(desc=["SF", "FG"])), "action 1 in state 0 gave state 0"),
    "one-hot": (lambda: wrappers.FlattenObservation(lake()), "makes each observation a Box"),
    "aliased": (
        lambda: wrappers.TransformObservation(lake(), lambda s: s // 4, Discrete(4)),
        "other states",
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_environment_that_departs_from_its_table_is_refused(name):
    make, said = OTHERS[name]
    with pytest.raises(ul.InputError, match=f"is not the model.*{said}"):
        ul.from_gymnasium(make(), discount=0.9)


@pytest.mark.parametrize(
    "env",
    [
        "FrozenLake8x8-v1",
        "CliffWalkingSlippery-v1",
        Recipe("Taxi-v4", {"is_rainy": True}),
        lambda: wrappers.RecordEpisodeStatistics(lake()),
    ],
    ids=["lake", "cliff", "taxi", "statistics"],
)
def test_the_check_changes_nothing_in_a_true_table(env):
    checked, plain = (ul.from_gymnasium(env, discount=0.9, check=c) for c in (True, False))
    np.testing.assert_array_equal(ul.solve(checked).values, ul.solve(plain).values)


def test_a_fair_coin_is_never_refused_and_its_own_start_and_limit_are_found():
    for salt in range(20):
        mdp = ul.from_gymnasium(Coin(starts=(0, 1), salt=salt))
        assert (mdp.start.tolist(), ul.solve(mdp).values[0]) == ([0, 1], 7 / 2)


def test_a_start_that_is_random_and_unpublished_is_estimated():
    with pytest.warns(UserWarning, match="start is estimated"):
        mdp = ul.from_gymnasium(Coin(starts=(0.8, 0.2)))
    np.testing.assert_allclose(mdp.start, [0.8, 0.2], atol=0.02)


def test_the_environment_goes_on_as_if_it_had_not_been_lent():
    def play(interrupt):
        env = wrappers.RecordEpisodeStatistics(gym.make("Taxi-v4", is_rainy=True))
        states = [env.reset(seed=3)[0], env.step(1)[0]]
        interrupt(env)
        return states + [env.step(at % 4)[:4] for at in range(199)], list(env.length_queue)

    assert play(ul.from_gymnasium) == play(id)


def test_the_check_is_neither_shown_nor_recorded(monkeypatch, tmp_path):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(FrozenLakeEnv, "render", lambda _: pytest.fail("It was rendered."))
    env = minari.DataCollector(lake(render_mode="human"))
    ul.from_gymnasium(wrappers.ClipReward(env, 0, 1))
    assert (env._storage.total_steps, env.render_mode) == (0, "human")


def test_a_horizon_beyond_the_time_limit_is_pointed_out():
    with pytest.warns(UserWarning, match="stops after 100 steps"):
        assert ul.from_gymnasium("FrozenLake-v1", horizon=101).horizon == 101


def test_what_is_not_one_environment_with_a_table_is_named():
    with pytest.raises(ul.InputError, match="not a SyncVectorEnv"):
        ul.from_gymnasium(gym.make_vec("FrozenLake-v1", 2))
    (env := Coin()).P = np.full((2, 1, 2), 0.5)
    with pytest.raises(ul.InputError, match="must list"):
        ul.from_gymnasium(env)
