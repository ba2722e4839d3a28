"""What-ifs, against solving the changed model from scratch."""

import numpy as np
import pytest
from worlds import differences, grid

import ulterior as ul
from ulterior import analyse


def from_scratch(fit, transitions, rewards):
    first = fit.demonstrations.states[fit.demonstrations.offsets[:-1]]
    start = np.bincount(first, minlength=16) / len(first)
    mdp = ul.MDP(transitions, rewards, discount=0.9, horizon=fit.mdp.horizon, start=start)
    best = ul.soft_value_iteration(mdp)
    if mdp.horizon:
        return best, ul.occupancy(mdp, best.policy, "per-step").sum(axis=0), start @ best.values
    chain = np.einsum("sa,sat->st", policy := best.policy.probabilities(), transitions)
    return best, np.linalg.matrix_power(chain, 2**16)[0][:, None] * policy, start @ best.values


def test_every_kind_of_change_agrees_with_a_fresh_solve(walkers, walk_fit):
    windy, features = grid(4, slip=0.5), walkers.features.copy()
    windy[3, 1] = 0
    features[:, :, 1] = (np.arange(16) == 10)[:, None]
    found = analyse.what_if(
        walk_fit,
        weights={"north": -0.2},
        scale={"goal": 2},
        features={"mud": np.arange(16) == 10},
        transitions=windy,
    )

    def solved(w):
        before = from_scratch(walk_fit, walkers.transitions, walkers.features @ w)
        return before, from_scratch(walk_fit, windy, features @ [2 * w[0], w[1], -0.2])

    def changes(w):
        (_, old, old_value), (_, new, new_value) = solved(w)
        return np.append(new_value - old_value, (new - old).sum(axis=1))

    (old, _, _), (new, masses, _) = solved(walk_fit.weights)
    np.testing.assert_allclose(found.policy.probabilities(0), new.policy.probabilities(0), 1e-9)
    np.testing.assert_allclose(found.places["value_change"], new.values - old.values, 1e-9)
    assert found["after"][2] == pytest.approx(masses[:, 1].sum() / masses.sum())
    slopes = differences(changes, walk_fit.weights)
    reach = 1.959964 * np.sqrt(np.einsum("iq,ij,jq->q", slopes, walk_fit.covariance, slopes))
    highs = np.append(found["high_95"][0], found.places["occupancy_high_95"])
    np.testing.assert_allclose(highs - changes(walk_fit.weights), reach, rtol=1e-3)


def test_new_transitions_are_matched_by_label(walkers, walk_fit):
    windy, order = grid(4, slip=0.5), np.random.default_rng(0).permutation(16)
    timing = {"discount": 0.9, "horizon": walk_fit.mdp.horizon}
    shuffled = ul.MDP(
        windy[order][:, ::-1][..., order], **timing, states=order, actions=[3, 2, 1, 0]
    )
    plain, found = (analyse.what_if(walk_fit, transitions=each) for each in (windy, shuffled))
    np.testing.assert_allclose(found["change"], plain["change"], atol=1e-9)
    np.testing.assert_allclose(found.places["value_after"], plain.places["value_after"])


def test_an_answer_that_depends_on_an_unidentified_weight_is_refused(walkers, walk_fit):
    twice = np.dstack([walkers.features, walkers.features[..., 1:2], np.ones((16, 4, 1))])
    fit = walk_fit.refit(features=twice, names=[*walkers.names, "mud again", "constant"])
    with pytest.raises(ul.InputError, match="did not fix"):
        analyse.what_if(fit, scale={"mud": 2})
    found, plain = (analyse.what_if(each, scale={"goal": 2}) for each in (fit, walk_fit))
    assert found.change("value") == pytest.approx(plain.change("value"), rel=1e-5)
    assert found["high_95"][0] == pytest.approx(plain["high_95"][0], rel=1e-4)
    assert np.isnan(found["before"][0])


def test_closing_a_street_agrees_with_a_network_that_lacks_it(drive_fit):
    city, demand = drive_fit.network, drive_fit.demand
    flows = drive_fit.model.flows(demand).links["flow"]
    free = ~np.isin(city.links.values, [demand.origins, demand.destinations])
    closed = np.where(free, flows, 0).argmax()
    fit = ul.routes.fit(drive_fit.trips, "length_km,u_turn")
    found = analyse.what_if(fit, close=[city.links[closed]], scale={"u_turn": 2})
    table, kept = city.table(), np.arange(len(flows)) != closed
    smaller = ul.routes.Network.of(
        table["from_node"][kept],
        table["to_node"][kept],
        {"length_km": table["length_km"][kept]},
        links=table["link_id"][kept],
    )
    weights = dict(zip(fit.names, fit.weights * [1, 2], strict=True))
    after = ul.routes.RouteModel.of(smaller, weights).flows(demand)
    np.testing.assert_allclose(found.places["flow_after"][kept], after.links["flow"], atol=1e-9)
    assert found["after"][0] == pytest.approx(after.pairs["expected_utility"].mean())
    assert found["low_95"][0] < found.change("value") < found["high_95"][0] < 0


def test_dearer_engines_are_replaced_less(buses):
    found = analyse.what_if(buses, scale={"replacement_cost": 1.2})
    assert found.change("share of replace") < 0
    assert analyse.what_if(buses).finding() == "Nothing changes."


def test_a_change_must_suit_the_fit(walk_fit, drive_fit):
    for fit, change in [(walk_fit, {"close": [1]}), (drive_fit, {"transitions": grid(4)})]:
        with pytest.raises(ul.InputError, match="A fit of steps takes"):
            analyse.what_if(fit, **change)
    with pytest.raises(ul.InputError, match="Did you mean 'goal'"):
        analyse.what_if(walk_fit, scale={"gaol": 2})
