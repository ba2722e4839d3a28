"""Fits of the richer route models: what they find, what they refuse, and the commands."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import ulterior as ul
from ulterior.routes import Network, RouteModel, Trips

TRUTH = {"length_km": -12.0, "length_km*income": -5.0, 'u_turn*(hour == "peak")': -1.5}


@cache
def city():
    return ul.routes.generate_city(4, kept=1.0, seed=0)


@cache
def trips():
    rng = np.random.default_rng(0)
    columns = {"income": rng.uniform(0.5, 1.5, 300), "hour": rng.choice(["peak", "off"], 300)}
    model = RouteModel.of(city(), TRUTH, columns=columns)
    return model.sample(*rng.choice(city().links.values, (2, 300)), columns=columns, seed=rng)


def test_on_parallel_roads_it_is_a_logit_with_interactions():
    rng, km, toll = np.random.default_rng(0), np.array([1.0, 2, 3]), np.array([2.0, 1, 0.5])
    network, income = Network.of("aaa", "bbb", {"km": km, "toll": toll}), rng.uniform(1, 3, 400)
    taken = (-km - 2 * toll / income[:, None] + rng.gumbel(size=(400, 3))).argmax(axis=1)

    def loss(w):
        utilities = w[0] * km + w[1] * toll / income[:, None]
        return np.sum(np.logaddexp.reduce(utilities, axis=1) - utilities[range(400), taken])

    seen = replace(Trips.of(network, taken[:, None]), columns={"Income": income})
    fit = ul.routes.fit(seen, "km,toll/income", origin="node", destination="node")
    best = minimize(loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12})
    np.testing.assert_allclose(fit.weights, best.x, atol=1e-6)
    assert fit.log_likelihood == pytest.approx(-best.fun)


def test_a_weight_for_each_category_is_that_of_a_fit_to_its_trips_alone():
    fit, is_peak = (
        ul.routes.fit(trips(), "length_km,length_km*hour"),
        trips().columns["hour"] == "peak",
    )
    peak, off = (ul.routes.fit(trips().select(own), "length_km") for own in (is_peak, ~is_peak))
    commonest, other = (peak, off) if is_peak.mean() > 0.5 else (off, peak)
    np.testing.assert_allclose(
        np.cumsum(fit.weights), [*commonest.weights, *other.weights], rtol=1e-6
    )
    assert fit.std_errors[0] == pytest.approx(commonest.std_errors[0], rel=1e-5)


def test_a_groups_weights_need_not_converge_for_the_travellers_of_another():
    """At the rich's weight, the poor would go round and round."""
    is_rich = trips().columns["hour"] == "peak"
    seen = replace(trips(), columns={"income": np.where(is_rich, 9, 1), "rich": is_rich})
    pooled = ul.routes.fit(seen, "length_km*income")
    groups = ul.analyse.by_group(pooled, "rich")
    alone = [ul.routes.fit(seen.select(own), "length_km*income") for own in (~is_rich, is_rich)]
    np.testing.assert_allclose(groups.weights, [each.weights[0] for each in alone], rtol=1e-6)
    np.testing.assert_allclose(groups.std_errors, [each.std_errors[0] for each in alone], rtol=1e-4)
    total = sum(each.log_likelihood for each in alone)
    assert groups.log_probabilities(groups.sample_of()).sum() == pytest.approx(total)
    counts = ul.analyse.feature_counts(groups)
    np.testing.assert_allclose(counts["observed"], counts["expected"], rtol=1e-6)
    whole, *parts = (ul.analyse.what_if(fit, change="length_km * 1.1") for fit in [groups, *alone])
    flows = sum(part.places["flow_after"] for part in parts)
    np.testing.assert_allclose(whole.places["flow_after"], flows, atol=1e-4)
    values = [part.change("value") for part in parts]
    assert whole.change("value") == pytest.approx(np.average(values, weights=np.bincount(is_rich)))


def test_an_attribute_of_the_destination_is_as_a_column_of_the_trips():
    goals = trips().destinations("link")
    columns = {
        "kind": city().link_attributes["road"][goals],
        "x": city().coordinates[city().heads[goals], 0],
    }
    axis = [*city().node_table()][1]
    named = ul.routes.fit(
        trips(), ["length_km", "road == destination_road", f"length_km*destination_{axis}"]
    )
    given = ul.routes.fit(replace(trips(), columns=columns), "length_km,road == kind,length_km*x")
    np.testing.assert_allclose(named.weights, given.weights, rtol=1e-6)
    assert np.isfinite(named.std_errors).all()
    with pytest.raises(ul.InputError, match="destination_road, which a node lacks"):
        named.model.between("link", "node").flows(0, 3)


@pytest.mark.parametrize("values", [3, 300])
def test_a_date_among_the_travellers_columns_fits_as_its_day_does(values):
    days = np.round(trips().columns["income"] * values) / values * 10
    seen = replace(trips(), columns={"day": days, "date": 20_270_100 + days})
    by_day, by_date = (ul.routes.fit(seen, ["length_km", f"length_km*{n}"]) for n in seen.columns)
    assert by_date.log_likelihood == pytest.approx(by_day.log_likelihood, abs=1e-5)
    assert by_date.weights[1] == pytest.approx(by_day.weights[1], rel=1e-4)
    assert by_date.std_errors[1] == pytest.approx(by_day.std_errors[1], rel=1e-3)


def test_weights_that_the_trips_cannot_fix_are_named():
    some = trips().select(slice(60))
    twice = ul.routes.fit(some, "length_km,length_km*income,length_km*(2*income + 1),u_turn")
    assert len(twice.unidentified) == 3
    assert np.isfinite(twice.std_errors[3])
    scaled = ul.routes.fit(some, "length_km,u_turn", nest="constant,exits")
    assert scaled.unidentified == ("length_km", "u_turn", "constant [nest]")
    never = replace(trips(), columns={"odd": np.random.default_rng(0).uniform(1, 2, 300)})
    never = never.select([len({*route} & {0}) == 0 for route in never])
    seen = replace(
        never, network=city().with_attributes({"first": np.arange(len(city().links)) == 0})
    )
    assert ul.routes.fit(seen, "length_km,first*odd").unbounded == ("first*odd",)


def test_a_start_is_found_when_only_a_travellers_feature_is_a_cost():
    some = trips().select(slice(60))
    fit = ul.routes.fit(some, "length_km*income,length_km*(income - 1)")
    other = ul.routes.fit(some, "length_km,length_km*income")
    assert fit.log_likelihood == pytest.approx(other.log_likelihood)


def test_link_sizes_errors_allow_for_its_reference_as_a_jackknife_of_both_fits_does():
    truth = {"length_km": -14.0, "u_turn": -1.5, "link_size": -2.0}
    pairs = [0, 5, 9, 20], [40, 33, 17, 2]
    seen = RouteModel.of(city(), truth).sample(*pairs, 150, seed=0)
    seen.columns["fold"] = fold = np.arange(len(seen)) % 8
    fit = ul.routes.fit(seen, list(truth), cluster="fold")
    refits = [
        fit.refit(seen.weighted(1 + 0.01 * (fold == k), "frequency"), errors="none")
        for k in range(8)
    ]

    def spread(found):
        moves = [found(each) - found(fit) for each in refits]
        return np.sqrt(np.sum(np.square(moves), axis=0) * 8 / 7) / 0.01

    def flows(fitted):
        return fitted.model.changed(close=[15]).flows(demand).links["flow"]

    np.testing.assert_allclose(fit.std_errors, spread(lambda each: each.weights), rtol=0.02)
    demand = ul.routes.Demand(("link", "link"), *map(np.array, pairs), np.ones(4))
    closed = ul.analyse.what_if(fit, close=[15], demand=demand).places
    with np.errstate(invalid="ignore"):  # A flow's interval is symmetric in its log.
        reach = np.log(closed["flow_after_high_95"] / closed["flow_after"]) * closed["flow_after"]
    used = closed["flow_after"] > 0.01
    np.testing.assert_allclose(
        reach[used] / fit.critical_value(0.95), spread(flows)[used], rtol=0.03, atol=1e-6
    )
    assert "too small" in replace(fit, errors="hessian").caveats()[-1]
    plain = ul.routes.fit(seen, ["length_km", "u_turn"])
    assert fit.as_json()["link_size_at"] == pytest.approx(plain.as_json()["weights"])


def test_shards_keep_the_travellers_columns_and_share_the_first_stage(monkeypatch):
    some, features = trips().select(slice(60)), "length_km,length_km*income,link_size"
    whole = ul.routes.fit(some, features)
    monkeypatch.setattr("ulterior.routes.shards.machines", lambda _: [1, 1, 1])
    shared = ul.routes.fit(some, features)
    np.testing.assert_allclose(shared.weights, whole.weights, rtol=1e-5)
    np.testing.assert_allclose(shared.std_errors, whole.std_errors, rtol=1e-4)


def test_ratios_and_feature_counts_leave_out_the_nests():
    fit = ul.routes.fit(trips(), "length_km,u_turn", nest=["exits"])
    assert list(ul.analyse.ratios(fit, "length_km")["feature"]) == ["u_turn"]
    counts, flows = ul.analyse.feature_counts(fit), fit.model.flows(fit.demand)
    assert dict(zip(counts["feature"], counts["expected"], strict=True)) == pytest.approx(
        flows.features
    )
    with pytest.raises(ul.InputError, match="sets a scale"):
        ul.analyse.ratios(fit, "exits [nest]")
    with pytest.raises(ul.InputError, match="sets a scale"):
        ul.analyse.what_if(fit, close=[3], per="exits [nest]")


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ("length_km*incme", {}, "no attribute 'incme'.*income"),
        ('length_km*(hour == "Peak")', {}, "never 'Peak'|Spell them alike"),
        ("link_size", {}, "there are none"),
        ("length_km", {"link_size_at": {"length_km": -9}}, "add it to the features"),
        ("length_km,link_size", {"link_size_at": {"link_size": -9}}, "its own reference"),
        ("length_km", {"nest": "u_turn"}, "cannot depend on u_turn"),
        ("length_km", {"nest": "income"}, "cannot depend on income"),
        ("length_km*log(income - 1)", {}, "for trip"),
        ("length_km,log(link_size)", {}, "for link .*, for trip"),
    ],
)
def test_a_faulty_model_is_refused_with_its_cause(features, options, message):
    with pytest.raises(ul.InputError, match=message):
        ul.routes.fit(trips(), features, **options)


def test_what_cannot_be_done_says_what_is_missing(monkeypatch):
    model = RouteModel.of(city(), TRUTH, columns=trips().columns)
    with pytest.raises(ul.InputError, match="each traveller's hour, which was not given"):
        model.flows(0, 5, columns={"income": 1})
    with pytest.raises(ul.InputError, match="one for each of 2 pairs"):
        model.flows([0, 1], 5, columns={"income": [1, 2, 3], "hour": "off"})
    with pytest.raises(ul.InputError, match="these trips have no such column"):
        model.score(replace(trips(), columns={}))
    with pytest.raises(ul.InputError, match="cannot use link_size"):
        ul.routes.fit(ul.routes.Sightings.of(city(), list(trips())), "length_km,link_size")
    monkeypatch.setattr("ulterior.routes.varied.travel.MOST_WORK", 1000)
    with pytest.raises(ul.InputError, match="needs 300 solves"):
        model.score(trips())


def test_columns_are_matched_with_the_pairs_by_index_and_replace_a_demands_own():
    model = RouteModel.of(city(), TRUTH, columns=trips().columns)
    frame = pd.DataFrame({"from": [0, 1], "to": [40, 30], "income": [1, 3], "hour": "peak"})
    ends, turned = (frame["from"], frame["to"]), frame[::-1]
    alone = [model.flows(row["from"], row["to"], columns=row) for _, row in frame.iterrows()]
    demand = ul.routes.Demand(("link", "link"), *ends, np.ones(2), {"income": 9, "hour": "peak"})
    for flows in (
        model.flows(*ends, columns=turned),
        model.flows(demand, columns={"income": turned["income"]}),
    ):
        np.testing.assert_allclose(flows.links["flow"], sum(each.links["flow"] for each in alone))
    assert model.sample(*ends, columns=turned).columns["income"].tolist() == [1, 3]


@pytest.mark.parametrize("feature", ['u_turn*(hour == "peak")', "u_turn*hour=peak"])
def test_another_spelling_of_a_travellers_text_is_not_taken_for_another_value(feature):
    model = RouteModel.of(city(), {"length_km": -20, feature: -1}, columns=trips().columns)
    with pytest.raises(ul.InputError, match="'Peak' for the journey from link 1 to link 5"):
        model.flows([0, 1], 5, columns={"hour": ["night", "Peak"]})


def test_a_travellers_numbers_are_read_however_they_are_written(tmp_path):
    def read(*cells, **how):
        rows = [f"{trip};{trip};{cell}" for trip, cell in enumerate(cells)]
        (path := tmp_path / "trips.csv").write_text("\n".join(["trip_id;link_id;x", *rows]))
        return ul.io.read_trips(path, city(), **how or {"attributes": "x"})

    np.testing.assert_equal(read("1,5", "1,50", "N/A", "2").columns["x"], [1.5, 1.5, np.nan, 2])
    with pytest.raises(ul.InputError, match=r"'refused' for trip 2.*category\(x\)"):
        ul.routes.fit(read("1", "2", "refused"), "length_km*x")
    with pytest.raises(ul.InputError, match="read it with attributes="):
        ul.routes.fit(read("1.5", "1.50", groups="x"), "length_km*x")


def test_a_name_that_the_links_and_the_trips_share_is_remarked_on():
    with pytest.warns(ul.UlteriorWarning, match="both have 'road'"):
        model = RouteModel.of(city(), {"length_km*road=main": -1}, columns={"road": "wet"})
    assert not model.features.varies


def test_a_table_by_destination_that_lists_every_link_must_have_the_destination():
    n = len(city().links)
    table = {"link_id": np.arange(n), "destination_link": np.full(n, 5), "far": np.ones(n)}
    network = ul.io.read_network(city().table(), by_destination=table)
    model = RouteModel.of(network, {"length_km": -14, "far": -1})
    same = RouteModel.of(network, {"length_km": -14, "constant": -1})
    np.testing.assert_allclose(model.flows(0, 5).links["flow"], same.flows(0, 5).links["flow"])
    with pytest.raises(ul.InputError, match=r"far is blank .* to link 6"):
        model.flows(0, 6)
    with pytest.raises(ul.InputError, match="for each link and destination"):
        model.changed(attributes={"far": {0: 2}})


def test_a_row_by_destination_holds_for_both_directions_of_two_way_links():
    links = {"link_id": [1, 2], "from_node": [0, 1], "to_node": [1, 2], "directed": [0, 0]}
    signs = {"link_id": ["1", "1:reverse"], "destination_link": [2, 2], "signed": [3, 4]}
    table = ul.io.read_network(links, by_destination=signs | {"remarks": ["a", "b"]}).by_destination
    expected = np.outer([3, 0, 4, 0], [0, 1, 0, 1])  # The links are 1, 2, and then their reverses.
    np.testing.assert_equal(table.block("signed", 4, np.arange(4)), expected)


def test_the_commands_carry_the_travellers_columns_through(cli, tmp_path):
    signs = {"link_id": [0, 1, 2], "destination_node": [3, 3, 4], "signed": [1, 1, 1]}
    pairs = {
        "origin_link": [0, 0],
        "destination_link": [40, 40],
        "demand": [3, 1],
        "income": [1, 2],
    }
    tables = {
        "links": city().table(),
        "trips": trips().select(slice(40)).table(),
        "signs": signs,
        "pairs": pairs,
    }
    tables["ends"] = {name: values for name, values in pairs.items() if name != "demand"}
    incomes = tables["trips"]["income"].tolist()  # Every other row has a further 0.
    tables["trips"]["income"] = [f"{x:.4f}{'0' * (row % 2)}" for row, x in enumerate(incomes)]
    files = {name: tmp_path / f"{name}.csv" for name in tables}
    for name, table in tables.items():
        ul.io.write_table(table, files[name])
    features, saved = "length_km,length_km*min(income, 1.2),link_size,signed", tmp_path / "fit"
    given = "--links", files["links"], "--by-destination", files["signs"], "--features", features
    given += "--nest", "exits", "--link-size-at", "length_km=-14,u_turn=-1", "--fix", "signed=0.1"
    found = cli("routes", "fit", files["trips"], *given, "--json", "--out", saved).json
    assert list(found["weights"])[-1] == "exits [nest]"
    score = cli("routes", "score", saved, files["trips"], "--json").json
    assert score["log_probability"] * 40 == pytest.approx(found["log_likelihood"])
    flows = cli("routes", "flows", saved, files["pairs"], "--json").json
    direct = ul.load(saved).model.flows(0, [40, 40], [3, 1], columns={"income": [1, 2]})
    np.testing.assert_allclose(flows["links"]["flow"], direct.links["flow"])
    likely = cli("routes", "likely", saved, files["ends"], "-k", 1, "--json").json
    assert likely["income"] == [1, 2]
    assert likely["probability"][0] != likely["probability"][1]
