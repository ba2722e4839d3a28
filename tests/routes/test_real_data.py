"""Public trips, against independent fits by sparse LU. Borlänge's weights are also published."""

import numpy as np
import pytest

import ulterior as ul
from ulterior.routes.varied.likelihood import likelihood_of

REFERENCES = {
    "borlange": (
        {
            "travel_time": -2.494121,
            "left_turn": -0.933081,
            "link_constant": -0.411123,
            "u_turn": -4.458823,
        },
        [0.064434, 0.026288, 0.010319, 0.112850],
        -6302.9294,
    ),
    "shanghai_taxi": (
        {"length_m": -0.005036359, "constant": -0.425104, "u_turn": -1.552136},
        [0.0000255, 0.003106, 0.012624],
        -112155.759,
    ),
    "lausanne": (
        {"length_m": -0.016780, "constant": -0.125899, "u_turn": -6.610671},
        [0.000899, 0.006943, 0.513641],
        -791.0970,
    ),
}


@pytest.mark.parametrize("city", REFERENCES)
def test_default_settings_give_the_reference_fit(city, real_data, cli):
    (weights, errors, log_likelihood), folder = REFERENCES[city], real_data / city
    trips = folder / ("trips_train.csv" if city == "shanghai_taxi" else "trips.csv")
    table = "turns" if city == "borlange" else "links"
    network = f"--{table}", folder / f"{table}.csv"
    found = cli("routes", "fit", trips, *network, "--features", ",".join(weights), "--json").json
    assert found["converged"]
    assert found["weights"] == pytest.approx(weights, rel=1e-5)
    np.testing.assert_allclose(list(found["std_errors"].values()), errors, rtol=2e-3)
    assert found["log_likelihood"] == pytest.approx(log_likelihood, abs=5e-4)


@pytest.mark.parametrize(
    ("options", "weights", "log_likelihood"),
    [
        (
            {"nest": "own_time,exits"},
            [-1.5645, -0.5977, -0.2426, -2.9013, 0.1596, -0.1339],
            -6221.397,
        ),
        (
            {"link_size_at": [-2.5, -1, -0.4, -20]},
            [-3.06, -1.0572, -0.3528, -4.531, -0.2265],
            -6044.607,
        ),
    ],
)
def test_the_richer_models_peak_at_borlanges_references(
    options, weights, log_likelihood, real_data
):
    """One pass each. `benchmarks.routes.richer` makes the whole fits."""
    folder, names = real_data / "borlange", list(REFERENCES["borlange"][0])
    network = ul.io.read_network(folder / "links.csv", turns=folder / "turns.csv")
    if "link_size_at" in options:
        options = {"link_size_at": dict(zip(names, options["link_size_at"], strict=True))}
        names.append("link_size")
    features = ul.routes.RouteFeatures.of(network, names, **options)
    trips = ul.io.read_trips(folder / "trips.csv", network)
    point = likelihood_of(trips, features, ul.routes.Ends()).at(np.array(weights))
    assert point.value == pytest.approx(log_likelihood, abs=1e-3)
    step = np.linalg.solve(point.curvature().matrix, point.gradient)
    assert np.abs(step).max() < 1e-4  # The references have four places.


@pytest.fixture(scope="module")
def shanghai(real_data):
    folder = real_data / "shanghai_taxi"
    network = ul.io.read_network(folder / "links.csv", nodes=folder / "nodes.csv")
    return [ul.io.read_trips(folder / f"trips_{part}.csv", network) for part in ("train", "test")]


def test_shanghai_held_out_trips_with_three_features(shanghai):
    score = ul.routes.fit(shanghai[0], "length_m,constant,u_turn").model.score(
        shanghai[1], "length_m"
    )
    assert (score.log_probability, score.exact) == pytest.approx((-5.842, 0.274), abs=6e-4)


def test_shanghai_held_out_trips_with_an_offset_for_each_turn(shanghai):
    fit = ul.routes.fit(shanghai[0], "length_m,constant,u_turn", offsets="turn")
    score = fit.model.score(shanghai[1], "length_m")
    assert score.log_probability > -3.33
    assert score.exact > 0.485
