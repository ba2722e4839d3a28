"""Fits of simulated trips, and of cases with a known answer."""

from dataclasses import replace

import numpy as np
import pytest
from routes.oracles import EVERY_ENDS, WITH_TURNS, Dense, random_network, random_pairs

import ulterior as ul
from ulterior import InputError
from ulterior.core.errors import UnboundedError
from ulterior.routes import Ends, Network, RouteModel, Trips, fit, generate_city

TRUTH = {"length_km": -12.0, "road=main": 0.3, "left_turn": -0.8, "u_turn": -2.0}


@pytest.fixture(scope="module")
def trips():
    city = generate_city(12, kept=0.9, seed=0)
    return RouteModel.of(city, TRUTH).sample(*random_pairs(city, Ends(), 1500, 0), seed=0)


@pytest.fixture(scope="module")
def fitted(trips):
    return fit(trips, list(TRUTH))


def test_the_true_weights_are_recovered(fitted):
    assert fitted.converged
    assert (np.abs(fitted.weights - list(TRUTH.values())) < 3 * fitted.std_errors).all()


@pytest.mark.parametrize("ends", EVERY_ENDS, ids=str)
def test_weights_and_errors_are_those_of_the_dense_likelihood(ends):
    network = random_network(3)
    pairs = random_pairs(network, ends, 6, 1, apart=True)
    drawn = RouteModel.of(network, WITH_TURNS, ends).sample(*pairs, 100, seed=0)
    found = fit(drawn, list(WITH_TURNS), **vars(ends))

    def log_likelihood(weights):
        named = dict(zip(WITH_TURNS, weights, strict=True))
        dense = [Dense(network, named, ends, *pair) for pair in zip(*pairs, strict=True)]
        routes = [(dense[t // 100], np.array(drawn[t])) for t in range(600)]
        return sum(
            np.log(j.first[r[0]] * j.arcs[r[:-1], r[1:]].prod() / j.total) for j, r in routes
        )

    assert found.log_likelihood == pytest.approx(log_likelihood(found.weights))
    # Along a column of the covariance, scaled so, the log-likelihood has slope 0 and curvature −1.
    for step in 0.01 * found.covariance / found.std_errors[:, None]:
        up, down = log_likelihood(found.weights + step), log_likelihood(found.weights - step)
        assert abs(up - down) / 0.02 < 1e-4
        assert (up + down - 2 * found.log_likelihood) / 1e-4 == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize("errors", ["hessian", "outer-product", "robust"])
def test_two_parallel_links_are_a_coin(errors):
    network = Network.of("pp", "qq", {"slow": [0, 1]})
    coin = Trips.of(network, [[0], [1]]).weighted([30, 10], "frequency")
    found = fit(coin, "slow", origin="node", destination="node", errors=errors)
    small_sample = 40 / 39 if errors == "robust" else 1
    np.testing.assert_allclose(found.weights, np.log(10 / 30))
    np.testing.assert_allclose(found.std_errors**2, small_sample * (1 / 30 + 1 / 10), rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6, -1.0])
def test_rescaling_a_feature_rescales_only_its_weight(trips, fitted, unit):
    lengths = trips.network.link_attributes["length_km"] * unit
    found = fit(
        replace(trips, network=trips.network.with_attributes({"length_km": lengths})), list(TRUTH)
    )
    np.testing.assert_allclose(found.weights * [unit, 1, 1, 1], fitted.weights, rtol=1e-6)
    np.testing.assert_allclose(
        found.std_errors * [abs(unit), 1, 1, 1], fitted.std_errors, rtol=1e-4
    )


def test_a_start_is_found_where_no_feature_alone_is_a_cost(trips):
    lengths = trips.network.link_attributes["length_km"]
    noise = np.random.default_rng(0).normal(size=len(lengths))
    network = trips.network.with_attributes({"a": noise + lengths, "b": noise, "c": lengths})
    mixed, plain = (fit(replace(trips, network=network), names) for names in ("a,b", "c,b"))
    assert mixed.log_likelihood == pytest.approx(plain.log_likelihood)


def test_if_no_trip_makes_a_u_turn_that_weight_is_unbounded_and_the_others_right(trips):
    tails, heads = trips.network.tails, trips.network.heads
    routes = (np.array(trips[trip]) for trip in range(len(trips)))
    drawn = trips.select([(heads[route[1:]] != tails[route[:-1]]).all() for route in routes])
    found = fit(drawn, list(TRUTH))
    forbidden = fit(drawn, list(TRUTH), fixed={"u_turn": -100})
    assert found.unbounded == ("u_turn",)
    assert np.isnan(found.std_errors[3])
    np.testing.assert_allclose(found.weights[:3], forbidden.weights[:3], rtol=1e-5)
    np.testing.assert_allclose(found.std_errors[:3], forbidden.std_errors[:3], rtol=1e-4)


def test_shortest_paths_give_finite_weights_and_a_statement(trips):
    model = RouteModel.of(trips.network, {"length_km": -20.0})
    best = model.likely_routes(*random_pairs(trips.network, Ends(), 30, 0))
    found = fit(best, "length_km")
    assert found.unbounded == ("length_km",)
    assert found.model.score(best).exact == 1
    assert "No finite weight" in found.summary()


def test_features_that_no_choice_affects_are_named(trips, fitted):
    network = trips.network
    height = np.random.default_rng(0).normal(size=len(network.nodes))
    more = {"climb": height[network.heads] - height[network.tails], "zero": 0 * network.tails}
    found = fit(replace(trips, network=network.with_attributes(more)), [*TRUTH, "climb", "zero"])
    assert found.unidentified == ("climb", "zero")
    np.testing.assert_allclose(found.weights[:4], fitted.weights, rtol=1e-5)
    np.testing.assert_allclose(found.std_errors[:4], fitted.std_errors, rtol=1e-4)
    with pytest.raises(InputError, match="did not fix the weight of zero"):
        found.model.changed(attributes={"zero": {0: 1}})


def test_a_cycle_of_zero_length_is_named_and_a_constant_mends_it():
    network = Network.of("sppqrq", "pqqrqt", {"length": [1, 1, 2, 0, 0, 1]}, links="iabxyo")
    trips = Trips.of(network, ["iao", "iao", "ibo", "iaxyo"])
    with pytest.raises(UnboundedError, match=r"links '[xy]' and '[xy]'.*zero length.*'constant'"):
        fit(trips, "length")
    np.testing.assert_allclose(fit(trips, "length,constant").weights, np.log([1 / 3, 0.2**0.5]))


def test_a_corridor_of_5000_links_is_fitted():
    steps = np.repeat(np.arange(5000), 2)
    network = Network.of(steps, steps + 1, {"slow": np.tile([0.0, 1.0], 5000)})
    route = 2 * np.arange(5000) + (np.arange(5000) % 4 == 0)
    found = fit(
        Trips.of(network, [route]),
        "slow,constant",
        origin="node",
        destination="node",
        fixed={"constant": -2},
    )
    assert found.weights[0] == pytest.approx(np.log(1 / 3))
    assert found.log_likelihood == pytest.approx(1250 * np.log(0.25) + 3750 * np.log(0.75))
    assert found.std_errors[0] == pytest.approx((1 / 1250 + 1 / 3750) ** 0.5)


def test_weights_on_trips_count_as_repeats(trips, fitted):
    counts = np.arange(len(trips)) % 3
    weighted = fitted.refit(trips.weighted(counts, "frequency"))
    repeated = fit(trips.select(np.repeat(np.arange(len(trips)), counts)), list(TRUTH))
    np.testing.assert_allclose(weighted.weights, repeated.weights, rtol=1e-6)
    np.testing.assert_allclose(weighted.covariance, repeated.covariance, rtol=1e-4)
    assert weighted.iterations < repeated.iterations


def test_shards_of_trips_add_up(trips, fitted):
    shards = [fitted.specification.likelihood(trips.select(slice(n, None, 3))) for n in range(3)]
    points = [shard.at(fitted.weights) for shard in shards]
    assert sum(point.value for point in points) == pytest.approx(fitted.log_likelihood)
    np.testing.assert_allclose(sum(point.gradient for point in points), 0, atol=1e-5)
    information = sum(point.information().matrix for point in points)
    np.testing.assert_allclose(np.linalg.inv(information), fitted.covariance, rtol=1e-5)


@pytest.mark.parametrize("kind", ["link", "turn"])
def test_offsets_maximise_the_penalised_likelihood(trips, kind):
    # At the top, each offset × the penalty is the count observed less the count expected.
    found = fit(trips, "length_km,u_turn", offsets=kind, penalty=2.0)
    offsets, network = found.model.offsets(), trips.network
    pull = 2.0 * offsets["offset"]
    if kind == "turn":
        pull = np.bincount(offsets["to_link"], pull, len(network.links))
    observed = np.bincount(trips.links, minlength=len(network.links))
    assert found.converged
    np.testing.assert_allclose(
        pull, observed - found.model.flows(found.demand).links["flow"], atol=2e-3
    )
    assert found.log_likelihood == pytest.approx(found.model.log_probabilities(trips).sum())


def test_the_chosen_penalty_is_large_if_offsets_are_not_needed_and_smaller_if_they_are(trips):
    needless = fit(trips.select(slice(500)), list(TRUTH), offsets="turn", penalty="auto")
    needed = fit(trips.select(slice(500)), "length_km", offsets="turn", penalty="auto")
    assert needless.specification.penalty == 64 > 4 >= needed.specification.penalty


def test_a_saved_fit_predicts_and_refits_alike(trips, tmp_path):
    found = fit(trips, "length_km,road", offsets="link", fixed={"length_km": -13})
    found.save(tmp_path / "fit.ul")
    loaded = ul.load(tmp_path / "fit.ul")
    assert loaded.summary() == found.summary()
    assert loaded.specification == found.specification
    assert loaded.trips.network is loaded.model.network
    np.testing.assert_allclose(
        loaded.model.log_probabilities(trips), found.model.log_probabilities(trips)
    )
    np.testing.assert_allclose(loaded.refit().weights, found.weights, atol=1e-5)


def test_first_arrival_refuses_a_trip_that_passes_its_destination():
    network = Network.of([0, 1], [1, 0])
    with pytest.raises(InputError, match="Trip 1 passes its destination"):
        fit(Trips.of(network, [[0, 1], [0, 1, 0, 1]]), "constant", first_arrival=True)


@pytest.mark.parametrize("features", ["constant", "constant,u_turn"])
def test_an_observed_round_trip_is_given_that_it_takes_a_link(features):
    # Every round trip is some laps of one loop, so their number is geometric: here with mean 2.
    network = ul.routes.Network.of(list("abc"), list("bca"), links=["ab", "bc", "ca"])
    trips = ul.routes.Trips.of(network, [["ab", "bc", "ca"] * laps for laps in (1, 1, 2, 4)])
    fit = ul.routes.fit(trips, features, origin="node", destination="node")
    assert fit.weights[0] == pytest.approx(np.log(0.5) / 3)
    np.testing.assert_allclose(
        fit.model.log_probabilities(trips), np.log(0.5) * np.array([1, 1, 2, 4])
    )
