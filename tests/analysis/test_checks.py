"""Held-out scores, baselines and residuals, against direct calculation."""

import math
from collections import Counter

import numpy as np
import pytest

import ulterior as ul
from ulterior import analyse


def shown(episodes):
    return ul.Demonstrations(*zip(*episodes, strict=True))


def test_mice_in_a_maze_are_predicted_as_the_reference_says(real_data, cli, tmp_path):
    folder, saved = real_data / "mouse_maze", tmp_path / "mice.fit"
    tables = ["--transitions", folder / "transitions.csv", "--features", folder / "features.csv"]
    cli("fit", folder / "steps_train.csv", *tables, "--discount", 0.9, "--out", saved)
    found = cli("check", saved, folder / "steps_test.csv", "--json").json
    assert found["bits"][0] == pytest.approx(-1.36505, abs=1e-5)
    assert found["bits"][2] == pytest.approx(-2)


def test_given_weights_are_scored_as_a_fit_with_them_is(drivers, drive_fit):
    given = ul.routes.RouteModel.of(
        drivers.city, dict(zip(drive_fit.names, drive_fit.weights, strict=True))
    )
    trips = drivers.trips(-12, -0.5, 30, seed=3)
    found = analyse.check(given, trips)
    assert found["model"].tolist() == ["fitted reward", "chance"]
    assert found["bits"] == pytest.approx(analyse.check(drive_fit, trips)["bits"][::2])
    for counts in analyse.feature_counts, analyse.action_shares:
        assert counts(given, trips)["expected"] == pytest.approx(
            counts(drive_fit, trips)["expected"]
        )
    for refused in lambda: analyse.check(given), lambda: analyse.compare([given, drive_fit]):
        with pytest.raises(ul.InputError, match="Given weights"):
            refused()


def test_held_out_scores_equal_a_loop_over_the_decisions(walkers, walk_fit):
    unseen = walkers.episodes([1.0, -1.0, 0.5], 30, seed=5)
    found = analyse.check(walk_fit, shown(unseen))
    rows = [(t, s, a) for e in unseen for t, (s, a) in enumerate(zip(*e, strict=True))]
    chances = [walk_fit.policy.probabilities(t)[s] for t, s, _ in rows]
    logs = [math.log(p[a]) for p, (_, _, a) in zip(chances, rows, strict=True)]
    best = [np.isclose(p, p.max(), rtol=1e-9) for p in chances]
    hits = [tied[a] / tied.sum() for tied, (_, _, a) in zip(best, rows, strict=True)]
    assert (found.log_likelihood, found.accuracy) == pytest.approx((sum(logs), np.mean(hits)))
    assert (found["bits"][2], found["accuracy"][2]) == pytest.approx((-2, 0.25))


def test_cloning_learns_shares_that_differ_and_pools_those_that_do_not():
    rng = np.random.default_rng(0)
    for rates in (np.array([0.1, 0.9]), np.full(200, 0.02)):
        mdp = ul.MDP(np.full((len(rates), 2, len(rates)), 1 / len(rates)), discount=0.5)
        states = rng.integers(len(rates), size=(2, 6000))
        actions = (rng.random(states.shape) < rates[states]).astype(int)
        seen, unseen = map(ul.Demonstrations.unordered, states, actions)
        found = analyse.check(ul.maxent_irl(mdp, [[[0], [1]]] * len(rates), seen), unseen)
        true = np.log(np.where(actions[1], rates[states[1]], 1 - rates[states[1]])).sum()
        assert found["log_likelihood"][1] == pytest.approx(true, rel=0.02)


def test_leaving_one_out_equals_separate_fits(walkers):
    episodes = walkers.episodes([1.0, -1.0, 0.5], 6)
    parts = [
        analyse.check(walkers.fit(episodes[:at] + episodes[at + 1 :]), shown([episode]))
        for at, episode in enumerate(episodes)
    ]
    found = analyse.check(walkers.fit(episodes), folds=6)
    expected = sum(part["log_likelihood"] for part in parts)
    np.testing.assert_allclose(found["log_likelihood"], expected, rtol=1e-6)


def test_leaving_one_group_of_trips_out_equals_separate_fits(drivers):
    a, b = drivers.trips(-14, -0.8, 150), drivers.trips(-14, -0.8, 100, seed=1)
    parts = [analyse.check(drivers.fit(seen), unseen) for seen, unseen in [(a, b), (b, a)]]
    found = analyse.check(drivers.fit(a, b), folds=2, by="part")
    expected = sum(part["log_likelihood"] for part in parts)
    np.testing.assert_allclose(found["log_likelihood"], expected, rtol=1e-6)
    assert found["bits"][0] > found["bits"][1] > found["bits"][2]


@pytest.mark.parametrize("place", ["link", "node"])
@pytest.mark.parametrize("first_arrival", [False, True])
def test_chance_on_a_network_picks_among_the_turns_and_stopping(drivers, place, first_arrival):
    city, ends = drivers.city, ul.routes.Ends(place, place, first_arrival)
    model = ul.routes.RouteModel.of(city, {"length_km": -18.0}, ends)
    labels = city.labels(place).values
    trips = model.sample(labels[:20], labels[20:40], seed=0)
    fit = ul.routes.fit(trips, "length_km", destination=place, first_arrival=first_arrival)
    ways_out, expected = Counter(city.tails.tolist()), 0.0
    for trip in trips:
        links = city.indices("link", trip)
        expected -= math.log(ways_out[city.tails[links[0]]]) * (place == "node")
        for link in links:
            arrived = link == links[-1] or (
                place == "node" and city.heads[link] == city.heads[links[-1]]
            )
            expected -= math.log(
                arrived + ways_out[city.heads[link]] * (not (arrived and first_arrival))
            )
    assert analyse.check(fit, trips)["log_likelihood"][2] == pytest.approx(expected)


def test_frequency_weights_are_split_among_the_folds():
    coin = ul.MDP([[[1.0], [1.0]]], discount=0.5)
    counted = ul.Demonstrations.unordered([0, 0], [0, 1], frequency_weights=[3000, 1000])
    found = analyse.check(ul.maxent_irl(coin, [[[0], [1]]], counted))
    assert found.log_likelihood / 4000 == pytest.approx(
        0.75 * math.log(0.75) + 0.25 * math.log(0.25), abs=2e-3
    )


def test_whole_episodes_expect_the_features_of_the_occupancy(walkers):
    transitions = walkers.transitions
    mdp = ul.MDP(transitions, horizon=20, start=0, terminal=15)
    features = walkers.features.copy()
    features[15, :, 2] = 0
    policy = ul.soft_value_iteration(mdp.replace(rewards=features @ [16.0, -1.0, 0.5])).policy
    episodes = ul.simulate(mdp, policy, 200, seed=0)
    fit = ul.maxent_irl(mdp, features, episodes)
    found = analyse.feature_counts(fit)
    expected = 200 * np.einsum("sa,sad->d", ul.occupancy(mdp, fit.policy), features)
    np.testing.assert_allclose(found["expected"], expected, rtol=1e-9)
    assert found["observed"][1] == np.isin(episodes.states, [5, 6, 9]).sum()
    assert found["observed"][0] == np.sum((episodes.next_states == 15) & (episodes.steps < 19)) > 0


def test_action_shares_and_rates_average_the_policy(walk_fit):
    seen = walk_fit.demonstrations
    rows = np.array([walk_fit.policy.probabilities(t) for t in range(20)])[seen.steps, seen.states]
    shares, rates = analyse.action_shares(walk_fit), analyse.choice_rates(walk_fit, 2)
    np.testing.assert_allclose(shares["observed"], np.bincount(seen.actions) / seen.n_steps)
    np.testing.assert_allclose(shares["expected"], rows.mean(axis=0))
    assert rates["fitted"][3] == pytest.approx(rows[seen.states == 3, 2].mean())
    assert rates["observed"][3] == pytest.approx(np.mean(seen.actions[seen.states == 3] == 2))


def test_trips_match_their_own_features_and_total_length(drive_fit):
    counts, links = analyse.feature_counts(drive_fit), analyse.action_shares(drive_fit)
    np.testing.assert_allclose(counts["expected"], counts["observed"], rtol=1e-6)
    lengths = drive_fit.network.link_attributes["length_km"]
    assert links["expected"] @ lengths == pytest.approx(links["observed"] @ lengths)


def test_checks_say_what_they_lack(walkers):
    episodes = walkers.episodes([1.0, -1.0, 0.5], 3)
    with pytest.raises(ul.InputError, match="at least 5"):
        analyse.check(walkers.fit(episodes))
    with pytest.raises(ul.InputError, match="not a Solution"):
        analyse.check(ul.solve(walkers.mdp))
    with pytest.raises(ul.InputError, match="no group 'person'"):
        analyse.check(walkers.fit(episodes), by="person")
