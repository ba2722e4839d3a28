"""What-ifs, against solving the changed model from scratch."""

import numpy as np
import pytest
from worlds import differences, grid

import ulterior as ul
from ulterior import analyse
from ulterior.core.errors import ConvergenceWarning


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
    for fit, change in [(walk_fit, {"routes": "all"}), (drive_fit, {"transitions": grid(4)})]:
        with pytest.raises(ul.InputError, match="A what-if on this fit cannot change"):
            analyse.what_if(fit, **change)
    with pytest.raises(ul.InputError, match="Did you mean 'goal'"):
        analyse.what_if(walk_fit, scale={"gaol": 2})


def test_shares_are_long_run_rates_at_any_discount():
    # Working wears a machine out, one step in ten, and mending restores it.
    moves = np.array([[[0.9, 0.1], [1, 0]], [[0, 1], [1, 0]]])
    features = {"worn": [0, 1], "mend": [[0, 1], [0, 1]]}
    for discount in (0, 0.5, 0.99):
        mdp = ul.MDP(
            moves, [[0, -3], [-1, -4]], discount=discount, start=0, actions=["work", "mend"]
        )
        log = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 100, steps=50, seed=0)
        found = analyse.what_if(ul.maxent_irl(mdp, features, log), scale={"mend": 0.5})
        when_new, when_worn = found.policy.probabilities()[:, 1]
        worn = 0.1 * (1 - when_new) / (0.1 * (1 - when_new) + when_worn)
        rate = (1 - worn) * when_new + worn * when_worn
        np.testing.assert_allclose(found["after"][2:], [rate, worn, rate], rtol=1e-8)
        assert 0 < found["after_low_95"][2] < rate < found["after_high_95"][2] < 1
        assert (found.over, "long-run rates" in found.summary()) == ("long-run", True)


def test_a_long_run_may_be_periodic_or_depend_on_an_early_choice():
    ahead = [[1, 3], [2, 2], [1, 1], [3, 3]]
    mdp, features = ul.MDP(np.eye(4)[ahead], discount=0.5, start=0), np.eye(4)[:, [1]]
    log = ul.Demonstrations([[0, 1]] * 3 + [[0, 3]], [[0]] * 3 + [[1]])
    found = analyse.what_if(ul.maxent_irl(mdp, features, log))
    np.testing.assert_allclose(
        found.places["occupancy_before"], [0, 3 / 8, 3 / 8, 1 / 4], atol=1e-7
    )


def test_totals_are_for_a_whole_episode_where_episodes_end():
    mdp = ul.MDP([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], discount=0.5, terminal=1)
    log = ul.Demonstrations([[0] * 5 + [1]] * 20, [[0, 0, 0, 0, 1]] * 20)
    found = analyse.what_if(ul.maxent_irl(mdp, {"stay": [[1, 0], [0, 0]]}, log))
    totals = dict(zip(found["quantity"], found["before"], strict=True))
    assert [totals[name] for name in ("decisions", "total stay")] == pytest.approx([5, 4])
    assert found.over == "episode"


def test_the_buses_shares_are_their_long_run_rates(buses):
    myopic = buses.refit(mdp=buses.mdp.replace(discount=0))
    for fit in (buses, myopic):
        found = analyse.what_if(fit, scale={"replacement_cost": 0.5})
        for column, policy in (("before", fit.policy), ("after", found.policy)):
            rate = ul.occupancy(fit.mdp, policy, "average", start=0, steps=20_000)[:, 1].sum()
            assert found[column][2] == pytest.approx(rate, rel=0.005)


@pytest.mark.parametrize(("l2", "blanks"), [(0.1, 0), (0, 1010), (0.1, 1010)])
def test_a_penalty_or_many_features_do_not_hide_an_unidentified_weight(
    walk_fit, walkers, l2, blanks
):
    states = np.repeat(np.eye(16)[:, None], 4, axis=1)
    features = np.dstack([walkers.features, states, np.zeros((16, 4, blanks))])
    fit = walk_fit.refit(features=features, l2=l2)
    with pytest.raises(ul.InputError, match="did not fix"):
        analyse.what_if(fit, scale={"x1": 2})
    with pytest.raises(ul.InputError, match="unidentified"):
        analyse.ratios(fit, "x1")
    assert analyse.what_if(fit, scale={"x2": 2}).change("share of 0") > 0


def test_offsets_leave_closures_to_be_asked_but_not_weights(drive_fit):
    fit = ul.routes.fit(drive_fit.trips, "length_km,u_turn", offsets="link")
    with pytest.raises(ul.InputError, match="did not fix: length_km"):
        analyse.what_if(fit, scale={"length_km": 2})
    assert analyse.what_if(fit, scale={"u_turn": 2}).change("total u_turn") < 0
    assert analyse.what_if(fit, close=[fit.network.links[20]]).change("value") < 0


def test_a_fit_that_did_not_converge_answers_nothing(walk_fit):
    with pytest.warns(ConvergenceWarning):
        fit = walk_fit.refit(initial=None, max_iterations=1)
    for question in (analyse.what_if, lambda fit: analyse.ratios(fit, "goal")):
        with pytest.raises(ul.InputError, match="did not converge"):
            question(fit)


def test_predicted_flows_that_rest_on_a_loose_weight_are_refused(cli, tmp_path):
    # No trip could use the toll road, which leads elsewhere, so nothing fixes its weight.
    network = ul.routes.Network.of(
        ["A", "A", "A", "A"],
        ["B", "B", "C", "C"],
        {"km": [1.0, 2, 1, 2], "toll": [0.0, 0, 1, 0]},
        links=["a", "b", "c", "d"],
    )
    trips = ul.routes.Trips.of(network, [["a"], ["a"], ["b"]])
    ul.routes.fit(trips, "km,toll", origin="node", destination="node").save(tmp_path / "fit")
    for goal, code in (("B", 0), ("C", 1)):
        (demand := tmp_path / "demand.csv").write_text(f"origin,destination\nA,{goal}\n")
        for command in (
            ["routes", "flows", tmp_path / "fit"],
            ["what-if", tmp_path / "fit", "--close", "b", "--demand"],
        ):
            outcome = cli(*command, demand, "--places", "node")
            assert outcome.code == (code if command[0] == "routes" else 0), outcome.err
    assert "did not fix: toll" in " ".join(
        cli("routes", "flows", tmp_path / "fit", demand).err.split()
    )


def test_a_policy_that_never_leaves_its_well_keeps_the_rates_of_its_start():
    # Two wells of two states each. A step leaves the first once in 1e10, and the second in 1e12.
    moves = (
        np.tile(np.eye(2), (4, 1, 1))[:, :, [0, 1, 0, 1]]
        * np.kron([[1, 1e-10], [1e-12, 1]], np.ones((2, 2)))[:, None]
    )
    log = ul.Demonstrations([[0, 1, 1, 1]], [[1, 1, 1, 0]])
    fit = ul.maxent_irl(ul.MDP(moves, discount=0.5, start=0), {"up": [[0, 1]] * 4}, log)
    found = analyse.what_if(fit, scale={"up": 2})
    assert found["before"][2] == pytest.approx(0.75)
    assert found.places["occupancy_before"][:2].sum() == pytest.approx(1.1**-4, abs=0.01)
    assert "depend on the start" in " ".join(found.caveats())


def test_episodes_that_fall_into_a_trap_are_counted_until_then():
    moves = [[[0.99, 0, 0.01], [0, 1, 0]], [[0, 0, 0]] * 2, [[0, 0, 1]] * 2]
    mdp = ul.MDP(moves, discount=0.5, terminal=1, start=0)
    log = ul.Demonstrations([[0] * 5 + [1]] * 20, [[0, 0, 0, 0, 1]] * 20)
    found = analyse.what_if(ul.maxent_irl(mdp, {"stay": [[1, 0], [0, 0], [0, 0]]}, log))
    assert (found.over, found["before"][1]) == ("episode", pytest.approx(1 / (1 - 0.8 * 0.99)))
    assert "3.85%" in found.caveats()[0]
