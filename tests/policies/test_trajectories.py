"""Demonstrations in every layout become the rows that the environment itself gave."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import ulterior as ul
from ulterior.imitate import Examples, Trajectories

PLANE, PUSH, LINE = Box(-9, 9, (2,)), Box(-1, 1, (1,)), Box(-9, 9, (1,))
NESTED = Dict(place=PLANE, door=Discrete(3), bag=Tuple([Discrete(2), LINE]))
SPACES = [
    (PLANE, PUSH),
    (PLANE, PLANE),
    (LINE, Discrete(2)),
    (Discrete(5, start=2), Discrete(3, start=-1)),
    (Box(0, 255, (2, 3), np.uint8), MultiBinary(2)),
    (MultiDiscrete([3, 4]), MultiDiscrete([2, 2])),
    (Tuple([Discrete(4), Discrete(3)]), Discrete(2)),
    (NESTED, PUSH),
]


def drawn(space, count):
    return [space.sample() for _ in range(count)]


@pytest.mark.parametrize("lengths", [(3, 1), (1, 1), (4, 4, 4), (2,)], ids=str)
@pytest.mark.parametrize("spaces", SPACES, ids=range(len(SPACES)))
def test_every_layout_gives_the_same_rows(spaces, lengths, tmp_path):
    for space in spaces:
        space.seed(0)
    seen = [drawn(spaces[0], length + 1) for length in lengths]
    taken = [drawn(spaces[1], length) for length in lengths]
    pairs = list(zip(seen, taken, strict=True))
    acted = [pairs, (seen, taken), tuple(pairs), iter(pairs), [[*pair] for pair in pairs]]
    acted += [[(rows, actions + actions[:1]) for rows, actions in pairs]]
    acted += [[SimpleNamespace(obs=rows, acts=actions, terminal=True) for rows, actions in pairs]]
    watched = [seen]
    if spaces[0] is not NESTED:
        acted += [[(np.array(rows, float), np.array(actions, float)) for rows, actions in pairs]]
        watched += [list(map(np.array, seen))]
        watched += [np.array(seen)] if len(set(lengths)) == 1 else []
    if len(lengths) == 1:
        acted += pairs
        watched += seen + ([] if spaces[0] is NESTED else [np.array(seen[0])])
    for source, has_actions in [(s, True) for s in acted] + [(s, False) for s in watched]:
        Trajectories.of(source, *spaces).save(tmp_path / "saved")
        found = Trajectories.of(ul.load(tmp_path / "saved"), *spaces)
        assert (found.lengths.tolist(), found.terminated) == (list(lengths), None)
        np.testing.assert_equal(list(found.observations), [o for rows in seen for o in rows[:-1]])
        np.testing.assert_equal(list(found.last_observations), [rows[-1] for rows in seen])
        assert all(row in spaces[0] for row in found.observations)
        if has_actions:
            np.testing.assert_array_equal(found.actions, np.concatenate(taken))
            assert found.actions.dtype == spaces[1].dtype
        else:
            assert found.actions is None


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_episodes_keep_all_but_their_rewards(name):
    env = gym.make(name)
    spaces = env.observation_space, env.action_space
    played = ul.learn.collect_episodes(name, ul.model.make_policy(*spaces, "linear"), 4, seed=0)
    found = Trajectories.of(played, *spaces)
    for field in ("observations", "last_observations", "actions", "terminated", "times"):
        np.testing.assert_array_equal(getattr(found, field), getattr(played, field), strict=True)
    assert not hasattr(found, "rewards")
    assert len(Examples.of(found)) == played.lengths.sum()
    with pytest.raises(ul.InputError, match="no actions"):
        ul.behavior_cloning(replace(found, actions=None))


def test_examples_are_sorted_into_their_episodes():
    table = {"episode": [7, 3, 7, 3, 7], "x": [1, 2, 3, 4, 5], "y": [0.5] * 5}
    examples = ul.io.read_examples(table | {"action": [0, 1, 1, 0, 0]}, ["x", "y"])
    found = Trajectories.of(examples, PLANE, Discrete(2))
    assert found.observations.tolist() == [[2, 0.5], [1, 0.5], [3, 0.5]]
    assert (found.actions.tolist(), found.names) == ([1, 0, 1], ("x", "y"))
    assert found.last_observations[:, 0].tolist() == [4, 5]


def test_an_mdps_demonstrations_end_where_they_arrived():
    shown = ul.Demonstrations([[0, 1, 2], [2, 1, 0]], [[1, 1], [0, 0, 1]])
    found = Trajectories.of(shown, Discrete(3, start=10), Discrete(2))
    assert (found.observations.tolist(), found.actions.tolist()) == ([10, 11, 12, 11], [1, 1, 0, 0])
    assert (found.last_observations.tolist(), found.terminated) == ([12, 10], None)
    lake = ul.from_gymnasium("FrozenLake-v1", discount=0.9, check=False)
    walks = ul.simulate(lake, np.full((16, 4), 0.25), 30, seed=0)
    found = Trajectories.of(walks, Discrete(16), Discrete(4))
    assert set(found.last_observations) <= {5, 7, 11, 12, 15}
    assert not set(found.observations) & {5, 7, 11, 12, 15}
    assert found.terminated.all()


def test_select_takes_the_first_few_or_any():
    found = Trajectories.of([([0, 1], [0]), ([1, 2, 3], [1, 2]), ([4, 0], [3])], *[Discrete(5)] * 2)
    assert found.select(2).observations.tolist() == [0, 1, 2]
    picked = found.select([2, 1])
    assert (picked.actions.tolist(), picked.last_observations.tolist()) == ([3, 1, 2], [0, 3])
    for wrong, said in [(4, "the 3 episodes"), (0, "at least 1"), ([False] * 3, "No episode")]:
        with pytest.raises(ul.InputError, match=said):
            found.select(wrong)


def test_an_action_that_was_rounded_past_its_bound_is_put_back():
    found = Trajectories.of((np.zeros((2, 2)), [3.1416]), PLANE, Box(-np.pi, np.pi, (1,)))
    assert found.actions.tolist() == [[np.float32(np.pi)]]


GOOD = np.zeros((3, 2))
GAPPED = ul.Demonstrations([[0, 1, 0]], [[0, 0, 0]]).replace(steps=np.array([0, 1, 3]))


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (np.zeros((5, 3)), r"Episode 0, row 0: the observation has shape \(3,\).* 2 numbers"),
        (np.zeros(6), "has shape"),
        ([GOOD, np.zeros((3, 3))], r"Episode 1's observations have rows of \(3,\)"),
        ([GOOD, [[0, 0], [0]]], "Episode 1's observations differ in shape"),
        ([GOOD, [[0, 0], [0, np.nan], [0, 0]]], "Episode 1, row 1: .*finite"),
        ([GOOD, [[0, 0], [0, 0], [1e300, 0]]], "Episode 1, row 2: .*finite"),
        ([(GOOD, [0, 0]), (GOOD, [0, 1.5])], r"Episode 1, row 1: the action is \[1.5\].*clip"),
        ([(GOOD, [0, np.nan])], "Episode 0, row 1: the action.*finite"),
        ([(GOOD, GOOD)], "the action has shape"),
        ([(GOOD, [0])], "3 observations and 1 action"),
        ([(GOOD, [0, 0]), GOOD], "Only one of episodes 0 and 1"),
        ([GOOD, (GOOD, [0, 0])], "Only one of episodes 0 and 1"),
        ([GOOD, GOOD[:1]], "Episode 1 has 1 observation"),
        ([[["a", "b"], ["c", "d"]]], "array of numbers"),
        ([], "no episodes"),
        (None, "is a NoneType"),
        ("expert.npz", "io.read_trajectories"),
        (["expert.npz"], "io.read_trajectories"),
        (pd.DataFrame(GOOD), "io.read_trajectories"),
        ({"obs": GOOD}, "io.read_trajectories"),
        (SimpleNamespace(obs=GOOD, acts=[0, 0, 0], next_obs=GOOD), "loose steps"),
        (Examples.of(GOOD, [0, 0, 0]), "which episode"),
        (ul.Demonstrations.unordered([0, 1], [0, 0]), "unordered"),
        (GAPPED, "after episode 0, step 1"),
    ],
)
def test_a_fault_is_named(source, said):
    with pytest.raises(ul.InputError, match=said):
        Trajectories.of(source, PLANE, PUSH)


@pytest.mark.parametrize(
    ("source", "space", "said"),
    [
        (([0, 1, 2], [0, 2]), Discrete(3), "row 1: the action is 2, which is not in"),
        (([0, 1, 2], [0.5, 1]), Discrete(3), "row 0: the action is 0.5"),
        ([0, 1, 3], Discrete(3), "row 2: the observation is 3"),
        (np.eye(3), Discrete(3), "one-hot"),
        (([[0, 1], [1, 0]], [[0]]), Discrete(3), "the same episodes"),
        (np.zeros((5, 4)), LINE, "has shape"),
        ([(0, 1, 1), (1, 1, 0)], Tuple([Discrete(2)] * 2), "has shape"),
        ([{"a": 0}, {"a": 1}], Dict(b=Discrete(2)), "lacks the part"),
    ],
)
def test_a_value_outside_its_space_is_named(source, space, said):
    with pytest.raises(ul.InputError, match=said):
        Trajectories.of(source, space, Discrete(2))
