"""An MDP's arguments give the same model however they are labelled, ordered or stored."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import ulterior as ul
from ulterior.model.policies.encoding import Encoder, as_batch

STATES, ACTIONS = ["s2", "s10", "s1"], ["go", "back"]
BY_ACTION = np.array([[[0, 1, 0], [0, 0, 1], [0, 0, 1]], [[1, 0, 0], [1, 0, 0], [0, 0, 1]]], float)
MOVES = BY_ACTION.transpose(1, 0, 2)
ON_MOVE = np.zeros((3, 2, 3))
ON_MOVE[1, 0, 2] = 1
REWARDS = pd.DataFrame(ON_MOVE.sum(axis=2), STATES, ACTIONS).rename_axis(
    index="state", columns="action"
)
VALUES = [0.9, 1, 0]  # One reward of 1, on the second move.


def model(transitions=MOVES, rewards=None, **options):
    return ul.MDP(transitions, rewards, discount=0.9, states=STATES, actions=ACTIONS, **options)


def listed(array):
    return [sparse.csr_matrix(part) for part in array.transpose(1, 0, 2)]


@pytest.mark.parametrize(
    "transitions",
    [
        MOVES,
        sparse.csr_array(MOVES.reshape(6, 3)),
        listed(MOVES),
        np.array(listed(MOVES), object),
        {"back": BY_ACTION[1], "go": pd.DataFrame(BY_ACTION[0], STATES, STATES).iloc[::-1, ::-1]},
    ],
)
@pytest.mark.parametrize(
    "rewards",
    [
        ON_MOVE,
        listed(ON_MOVE),
        sparse.coo_array(ON_MOVE),
        sparse.csr_matrix(ON_MOVE.reshape(6, 3)),
        sparse.csr_matrix(np.where(MOVES > 0, ON_MOVE, np.inf).reshape(6, 3)),
        sparse.csr_matrix(REWARDS.to_numpy()),
        REWARDS.sort_index().sort_index(axis=1),
        REWARDS.stack().sort_index(),
    ],
)
def test_every_layout_gives_the_same_values(transitions, rewards):
    np.testing.assert_allclose(ul.solve(model(transitions, rewards)).values, VALUES, atol=1e-5)


def test_dense_rewards_may_follow_a_list_of_matrices_unless_that_is_ambiguous():
    by_action = ON_MOVE.transpose(1, 0, 2)
    assert model(listed(MOVES), by_action).rewards.tolist() == REWARDS.to_numpy().tolist()
    with pytest.raises(ul.InputError, match="could be either"):
        ul.MDP([sparse.eye_array(2)] * 2, np.zeros((2, 2, 2)), discount=0.5)
    with pytest.raises(ul.InputError, match=r"action 1 has shape \(3, 3\)"):
        ul.MDP([sparse.eye_array(2), sparse.eye_array(3)], discount=0.5)


def test_new_rewards_are_matched_by_label():
    long = REWARDS.stack().sort_index()
    for change in [
        {"rewards": long},
        {"pair_rewards": long},
        {"rewards": sparse.csr_array(REWARDS)},
    ]:
        assert model().replace(**change).rewards.tolist() == REWARDS.to_numpy().tolist()
    with pytest.raises(ul.InputError, match="state 's1', action 'back' is nan"):
        model().replace(rewards=long.iloc[1:])


def test_start_and_terminal_are_matched_by_label():
    for ends in (pd.Series({"s1": True, "s2": False, "s10": False}), {"s1": True, "s2": False}):
        mdp = model(start=pd.Series({"s10": 0.75, "s2": 0.25}), terminal=ends)
        assert (mdp.start.tolist(), mdp.terminal.tolist()) == ([0.25, 0.75, 0], [0, 0, 1])
    with pytest.raises(ul.InputError, match="labels or a mask"):
        ul.MDP(MOVES, discount=0.9, terminal=[0, 0, 1])


@pytest.mark.parametrize(
    "policy",
    [
        {"s1": "back", "s10": "go", "s2": "go"},
        pd.Series({"s1": 1, "s10": 0, "s2": 0}),
        pl.DataFrame({"action": ["back", "go", "go"], "state": ["s1", "s10", "s2"]}),
        pd.DataFrame({"back": [1, 0, 0], "go": [0, 1, 1]}, ["s1", "s10", "s2"]),
        {"s1": {"back": 1}, "s10": {"go": 1}, "s2": {"go": 1}},
    ],
)
def test_a_policy_is_matched_by_label(policy):
    values = ul.evaluate_policy(model(rewards=ON_MOVE), policy).values
    np.testing.assert_allclose(values, VALUES, atol=1e-5)


TABLE = {"state": ["s1", "s10", "s2"], "x": [3, 2, 1], "y": [6, 5, 4]}


@pytest.mark.parametrize(
    "features",
    [
        TABLE,
        pd.DataFrame(TABLE).set_index("state"),
        pd.DataFrame(TABLE).reset_index(names="Unnamed: 0"),
        pl.DataFrame(TABLE).with_row_index(),
        pa.table(TABLE),
        dict(pd.DataFrame(TABLE).set_index("state").items()),
        pd.DataFrame({"y": [4, 5, 6], "x": [1, 2, 3]}),
    ],
)
def test_features_are_matched_by_state_and_by_name(features):
    made = ul.Features.of(features, model().pairs, ["x", "y"])
    assert made.matrix.tolist() == [[1, 4], [2, 5], [3, 6]]


def test_features_of_pairs_need_a_terminal_state_only_once():
    long = REWARDS.stack().rename("x").drop(("s1", "go")).sort_index().reset_index()
    assert ul.Features.of(long, model(terminal="s1").pairs).matrix.ravel().tolist() == [
        0,
        0,
        1,
        0,
        0,
    ]
    with pytest.raises(ul.InputError, match=r"missing \(nan\) at state 's1', action 'go'"):
        ul.Features.of(long, model().pairs)


def test_a_masked_feature_is_missing():
    with pytest.raises(ul.InputError, match=r"missing \(nan\) at state 's10'"):
        ul.Features.of(np.ma.masked_equal([[1], [-99], [3]], -99), model().pairs)


@pytest.mark.parametrize(
    "column",
    [
        ["a", None],
        [1, np.nan],
        pd.Series(["a", None]),
        pl.Series([1, None]),
        np.ma.masked_equal([1, 9], 9),
    ],
)
def test_a_missing_label_is_not_one_more_label(column):
    for make in [
        lambda: ul.Demonstrations.unordered([0, 0], [0, 0], groups={"site": column}),
        lambda: ul.routes.Network.of(column, ["b", "c"]),
        lambda: ul.bandits.Log.of(column, [0, 1], [0.5, 0.5]),
        lambda: ul.bandits.BanditProblem.of_classes([[0], [1]], column),
    ]:
        with pytest.raises(ul.InputError, match=r"Row 1 of .* is missing"):
            make()


def test_a_mask_of_episodes_is_matched_by_label():
    shown = ul.Demonstrations([[0], [1], [2]], [[0], [0], [0]])
    assert shown.select(pd.Series({2: True, 1: False, 0: False})).states.tolist() == [2]


def test_a_neural_reward_takes_features_by_name():
    mdp, frame = model(), pd.DataFrame(TABLE).set_index("state")
    shown = ul.simulate(mdp, np.full((3, 2), 0.5), 10, steps=3, seed=0)
    with warnings.catch_warnings(action="ignore"):
        fit = ul.imitate.neural_irl(mdp, frame, shown, seed=0, max_iterations=1)
    assert fit.reward(frame[["y", "x"]]).tolist() == fit.reward(frame.to_numpy()).tolist()


def test_observations_are_taken_by_name_from_columns_or_the_index():
    frame = pd.DataFrame({"a": pd.Series([0, 0.4], dtype=object), "b": [Decimal("1.5")] * 2})
    encoder = Encoder.for_data(as_batch(frame.reset_index(names="Unnamed: 0")))
    assert encoder.names == ("a", "b")
    rows = [row for _, row in frame[["b", "a"]].iterrows()]
    for same in (frame, frame.set_index("b").assign(note=[None, [1]]), rows):
        assert encoder.features(same).tolist() == [[0, 1.5], [0.4, 1.5]]
