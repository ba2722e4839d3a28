"""A population's what-if, against those of its members."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import ulterior as ul
from ulterior import analyse
from ulterior.estimate import LinearFit, Member


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TwoKinds(LinearFit):
    """The first kind has the pooled weights, and the second twice those."""

    pooled: LinearFit
    first: object

    @classmethod
    def of(cls, fit, first):
        fields = {
            name: vars(fit)[name] for name in LinearFit.__dataclass_fields__ if name in vars(fit)
        }
        return cls(**fields, pooled=fit, first=first)

    @property
    def base(self):
        return self.pooled

    def unseen_direction(self):
        return None

    def members(self, parameters, observed=False):
        doubled = parameters.copy()
        doubled[: len(self.weights)] *= 2
        return [Member(parameters, self.first), Member(doubled, 1 - self.first)]


def kinds(fit):
    return fit, fit.with_parameters(2 * fit.weights)


@pytest.mark.parametrize("over", [None, "step", "observed"])
def test_a_population_adds_up_its_members(walk_fit, over):
    change = {"shift": {"mud": -1}, "over": over, "per": "goal"}
    found = analyse.what_if(TwoKinds.of(walk_fit, 0.3), **change)
    one, other = (analyse.what_if(each, **change) for each in kinds(walk_fit))
    for column in ("before", "after", "change"):
        np.testing.assert_allclose(
            found[column], 0.3 * one[column] + 0.7 * other[column], 1e-7, 1e-9
        )
    np.testing.assert_allclose(found.members[1].probabilities(0), other.policy.probabilities(0))
    assert found.change("welfare") == pytest.approx(
        (0.3 * one.change("value") + 0.7 * other.change("value") / 2) / walk_fit.weights[0]
    )


@pytest.mark.parametrize("over", ["episode", "observed"])
def test_each_group_begins_where_its_own_episodes_do(walkers, over):
    fit = walkers.fit(episodes := walkers.episodes([1.0, -1.0, 0.5], 150))
    shown = fit.demonstrations
    is_first = shown.states[shown.offsets[:-1]] < 5
    change = {"scale": {"mud": 2}, "over": over} | ({"steps": 7} if over == "episode" else {})
    found = analyse.what_if(TwoKinds.of(fit, 1.0 * is_first[shown.episode_of]), **change)
    expected = 0
    for kind, own in zip(kinds(fit), (is_first, ~is_first), strict=True):
        alone = replace(kind, demonstrations=shown.select(np.flatnonzero(own)))
        expected += own.sum() / len(episodes) * analyse.what_if(alone, **change)["after"]
    np.testing.assert_allclose(found["after"], expected, 1e-9)


def test_shares_are_taken_after_the_sum():
    # One kind stays for longer, so it makes more of the decisions.
    mdp = ul.MDP([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], discount=0.0, terminal=1, start=0)
    log = ul.Demonstrations([[0] * 3 + [1]] * 20, [[0, 0, 1]] * 20)
    fit = ul.maxent_irl(mdp, {"stay": [[1, 0], [0, 0]]}, log, constant=False)
    found = analyse.what_if(TwoKinds.of(fit, 0.5))  # Their odds of staying are 2 and 4.
    assert found.curve("decisions")["before"] == pytest.approx([4])
    assert found.curve("share of 1")["before"] == pytest.approx([1 / 4])


def test_each_kind_of_traveller_makes_its_own_trips(drive_fit):
    is_first, demand = np.arange(drive_fit.n_trips) % 3 == 0, drive_fit.demand
    found = analyse.what_if(TwoKinds.of(drive_fit, 1.0 * is_first), scale={"left_turn": 2})
    flows = sum(
        replace(drive_fit.model, weights=factor * drive_fit.weights * [1, 2, 1])
        .flows(replace(demand, demands=1.0 * own))
        .links["flow"]
        for factor, own in ((1, is_first), (2, ~is_first))
    )
    np.testing.assert_allclose(found.places["flow_after"], flows, 1e-9, 1e-12)
    assert found.members[1].weights == pytest.approx(2 * drive_fit.weights * [1, 2, 1])


def test_a_population_of_one_kind_has_the_pooled_fit_s_intervals_with_counted_moves(walkers):
    shown = ul.Demonstrations(*zip(*walkers.episodes([1.0, -1.0, 0.5], 100), strict=True))
    mdp = ul.count_mdp(shown, discount=0.9, horizon=walkers.mdp.horizon)
    fit = ul.maxent_irl(mdp, walkers.features, shown)
    found, plain = (analyse.what_if(each, scale={"x0": 2}) for each in (TwoKinds.of(fit, 1.0), fit))
    assert fit.nuisance is not None
    for column in ("change", "low_95", "after_high_95"):
        np.testing.assert_allclose(found[column], plain[column], 1e-4, 1e-7)
