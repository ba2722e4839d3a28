"""Trips with weights and clusters, against the closed forms of a choice between two roads."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ulterior as ul
from benchmarks.coverage.trips import TRIALS
from ulterior import InputError
from ulterior.routes import Network, Trips
from ulterior.routes.tuning import _held_out

ROADS = Network.of("pp", "qq", {"slow": [0, 1]}, links=["a", "b"])
fit = partial(ul.routes.fit, features="slow", origin="node", destination="node")


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(0)
    person = rng.integers(60, size=300)
    slow = rng.random(300) < rng.beta(1, 2, 60)[person]
    columns = {"trip_id": range(300), "link_id": np.where(slow, "b", "a"), "person": person}
    return pd.DataFrame(columns | {"factor": rng.integers(50, 150, 300), "odd": person % 2})


def sandwich(survey, unit):
    """The error of the log odds of a weighted share."""
    slow, weights = survey["link_id"] == "b", survey["factor"]
    share = np.average(slow, weights=weights)
    scores = (weights * (slow - share)).groupby(survey[unit]).sum()
    spread = np.sqrt((scores**2).sum() * len(scores) / (len(scores) - 1))
    return spread / (weights.sum() * share * (1 - share))


@pytest.mark.parametrize("option", ["sampling_weights", "weight"])
def test_expansion_factors_do_not_shrink_the_errors(survey, option):
    found = fit(ul.io.read_trips(survey, ROADS, **{option: "factor"}))
    assert found.std_errors[0] == pytest.approx(sandwich(survey, "trip_id"), rel=1e-5)
    assert found.refit().std_errors == pytest.approx(found.std_errors)
    assert ul.analyse.bootstrap(found, 100).std_errors == pytest.approx(found.std_errors, rel=0.2)
    assert ("--frequency-weights" in found.summary()) == (option == "weight")
    with pytest.raises(InputError, match="sampling weights"):
        ul.analyse.likelihood_ratio(found, found.refit(fixed={"slow": 0}))


def test_a_refit_to_weighted_trips_takes_the_errors_that_suit_them(survey):
    plain = fit(ul.io.read_trips(survey, ROADS))
    weighted = plain.refit(plain.trips.weighted(survey["factor"].to_numpy()))
    assert (plain.errors, weighted.errors) == ("hessian", "robust")


def test_a_released_fit_takes_the_valid_errors_when_refitted_with_weights():
    old = ul.load(Path(__file__).parents[1] / "project/saved/RouteFit.ul")
    assert old.has_same_trips(old.refit())
    assert old.refit(old.trips.weighted(np.full(len(old.trips), 100))).errors == "robust"


def test_frequency_weights_are_observed_trips(survey):
    found = fit(ul.io.read_trips(survey, ROADS, frequency_weights="factor"))
    totals = survey.groupby("link_id")["factor"].sum()
    assert found.std_errors[0] == pytest.approx(np.sqrt((1 / totals).sum()), rel=1e-5)
    with pytest.raises(InputError, match="not both"):
        ul.io.read_trips(survey, ROADS, frequency_weights="factor", sampling_weights="factor")


def test_clusters_reach_the_command_and_every_analysis(survey, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    survey.to_csv("trips.csv", index=False)
    ul.io.write_table(ROADS.table(), "links.csv")
    model = (
        "--links",
        "links.csv",
        "--features",
        "slow",
        "--origin",
        "node",
        "--destination",
        "node",
    )
    design = "--sampling-weights", "factor", "--cluster", "person", "--group", "odd"
    cli("routes", "fit", "trips.csv", *model, *design, "--out", "fit.ul")
    found = ul.load("fit.ul")
    assert found.std_errors[0] == pytest.approx(sandwich(survey, "person"), rel=1e-5)
    assert ul.analyse.bootstrap(found, 100).std_errors == pytest.approx(found.std_errors, rel=0.2)
    apart = [sandwich(half, "person") for _, half in survey.groupby("odd")]
    assert ul.analyse.by_group(found, "odd").std_errors == pytest.approx(apart, rel=0.02)
    classes = ul.analyse.latent_classes(found, starts=1)
    assert (classes.errors, classes.error_unit) == ("robust", "person")


def test_a_cluster_may_span_shards(survey, tmp_path, monkeypatch):
    monkeypatch.setattr("ulterior.routes.shards.machines", lambda _: [1, 1, 1])
    survey.to_parquet(path := tmp_path / "trips.parquet")
    options = {"sampling_weights": "factor", "groups": ["person"]}
    stored = fit(ul.io.open_trips(path, ROADS, **options), cluster="person")
    held = fit(ul.io.read_trips(path, ROADS, **options), cluster="person")
    for found in stored, held:
        assert found.std_errors[0] == pytest.approx(sandwich(survey, "person"), rel=1e-5)
        assert (found.sampled, found.cluster) == (True, "person")
    assert stored.has_same_trips(held)
    assert not stored.has_same_trips(fit(ul.io.read_trips(path, ROADS)))


def test_long_ids_stay_apart_as_clusters_and_a_blank_is_refused(survey):
    long = survey.assign(person=survey["person"] + 2**60)
    assert (
        fit(ul.io.read_trips(long, ROADS, groups=["person"]), cluster="person").n_error_units == 60
    )
    blank = survey.assign(person=survey["person"].where(survey["trip_id"] != 7))
    with pytest.raises(InputError, match="person is blank for trip 7"):
        fit(ul.io.read_trips(blank, ROADS, groups=["person"]), cluster="person")


def test_fits_know_whether_their_trips_are_the_same():
    def of(routes, network=ROADS):
        return fit(Trips.of(network, routes))

    turned = Network.of("pp", "qq", {"slow": [1, 0]}, links=["b", "a"])
    assert of("aab").has_same_trips(of("baa", turned))
    assert of("aab").has_same_trips(fit(Trips.of(ROADS, "ab").weighted([2, 1], "frequency")))
    assert not of("aab").has_same_trips(of("abb"))


@pytest.mark.parametrize("count", [1, 100, 600])
def test_a_column_needs_a_value_for_each_trip(survey, count):
    trips = replace(ul.io.read_trips(survey, ROADS), columns={"g": ["x"] * count})
    for use in trips.table, lambda: trips.select([0]), lambda: ul.analyse.by_group(fit(trips), "g"):
        with pytest.raises(InputError, match="one value for each of the 300 trips"):
            use()


def test_a_fifth_of_the_independent_units_is_held_out(survey):
    trips = ul.io.read_trips(survey, ROADS, groups=["person"])
    is_held = _held_out(trips, "person") > 0
    rest, held = ({*trips.columns["person"][part]} for part in (~is_held, is_held))
    assert (len(rest), len(held), rest & held) == (48, 12, set())
    counted = Trips.of(ROADS, "ab").weighted([30, 10], "frequency")
    assert _held_out(counted, None).tolist() == [6, 2]


def test_the_chosen_penalty_grows_with_the_expansion_factors():
    city = ul.routes.generate_city(5, kept=1, seed=0)
    model = ul.routes.RouteModel.of(city, {"length_km": -25.0, "u_turn": -3.0})
    trips = model.sample([0, 30], [50, 9], 150, seed=0)

    def penalty(trips):
        return ul.routes.fit(
            trips, "length_km", offsets="turn", penalty="auto"
        ).specification.penalty

    plain, expanded = (trips.weighted(np.full(300, factor), "sampling") for factor in (1, 1000))
    assert penalty(expanded) == 1000 * penalty(plain)


@pytest.mark.parametrize("setting", ["trips", "trips, sampling weights", "trips, clusters"])
def test_intervals_cover_and_tests_keep_their_size(setting):
    trials = pd.DataFrame(map(TRIALS[setting], np.random.default_rng(0).spawn(40)))
    assert trials.filter(like="covers").to_numpy().mean() > 0.89
    assert trials.filter(like="rejects").to_numpy().mean() < 0.15
