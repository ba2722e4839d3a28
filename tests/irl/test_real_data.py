"""Public logs, against published tables and independent fits."""

import numpy as np
import pandas as pd
import pytest

import ulterior as ul
from ulterior.plan import equations


def command(folder, steps="steps.csv"):
    tables = ["--transitions", folder / "transitions.csv", "--features", folder / "features.csv"]
    return ["fit", folder / steps, *tables, "--json"]


def numbers(found, key):
    return list(found[key].values())


@pytest.mark.parametrize(
    ("discount", "weights", "errors", "log_likelihood", "published_errors"),
    [
        (0.9999, [9.75572, 2.62761], [0.90114, 0.47142], -300.2502, [1.2265, 0.6173]),
        (0, [7.30556, 70.27693], [0.37043, 7.65465], -306.6410, [0.5067, 10.7500]),
    ],
)
def test_rusts_buses(real_data, cli, discount, weights, errors, log_likelihood, published_errors):
    arguments = [*command(real_data / "rust_bus"), "--discount", discount]
    found = cli(*arguments).json
    assert (found["converged"], found["unidentified"]) == (True, [])
    assert numbers(found, "weights") == pytest.approx(weights, abs=1e-5)
    assert numbers(found, "std_errors") == pytest.approx(errors, rel=5e-4)
    assert found["log_likelihood"] == pytest.approx(log_likelihood, abs=1e-4)
    outer = cli(*arguments, "--errors", "outer-product").json
    assert numbers(outer, "std_errors") == pytest.approx(published_errors, abs=1e-4)


def test_the_errors_of_rusts_buses_agree_with_differences_of_relative_values(real_data):
    # Values near 10⁴ cost plain differences three digits; relative values lose none.
    folder = real_data / "rust_bus"
    tables = {name: folder / f"{name}.csv" for name in ("transitions", "features")}
    fit = ul.fit_tables(folder / "steps.csv", discount=0.9999, **tables)
    moves = fit.mdp.pair_transitions.toarray().reshape(90, 2, 90)
    features, shown = fit.features.matrix.reshape(90, 2, 2), fit.demonstrations

    def log_likelihood(weights):
        arrays, values = equations.ArrayMDP(moves, features @ weights, 0.9999), np.zeros(90)
        for _ in range(2500):
            values, policy = equations.soft_backup(arrays, values - values[0])
        return np.log(policy[shown.states, shown.actions]).sum()

    def bend(a, b):
        corners = [
            s * t * log_likelihood(fit.weights + s * a + t * b) for s in (1, -1) for t in (1, -1)
        ]
        return sum(corners) / 4e-6

    hessian = [[bend(a, b) for a in 1e-3 * np.eye(2)] for b in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(fit.std_errors, np.sqrt(-np.linalg.inv(hessian).diagonal()), 2e-5)


def test_mice_in_a_maze(real_data, cli):
    found = cli(*command(real_data / "mouse_maze", "steps_train.csv"), "--discount", 0.9).json
    weights = {"water": 0.779196, "home": 1.407245, "depth": 0.098667, "stay": -3.955358}
    assert found["weights"] == pytest.approx(weights, abs=1e-6)
    errors = [0.018277, 0.018957, 0.001582, 0.029504]
    assert numbers(found, "std_errors") == pytest.approx(errors, abs=1e-6)
    assert found["log_likelihood"] == pytest.approx(-89813.2948, abs=1e-4)


def test_rusts_buses_cannot_be_fitted_without_their_transitions(real_data, cli):
    folder = real_data / "rust_bus"
    result = cli(
        "fit", folder / "steps.csv", "--features", folder / "features.csv", "--discount", 0.9
    )
    assert (result.code, result.out) == (1, "")
    for words in ("40 of 78 states", "--partial-transitions", "--unavailable"):
        assert words in result.err
    assert "--unseen-unavailable" not in result.err


def test_buses_that_were_never_replaced_at_some_mileage_still_could_have_been(real_data, tmp_path):
    steps, features, moves = (
        real_data / "rust_bus" / f"{name}.csv" for name in ("steps", "features", "transitions")
    )
    for discount in (0, 0.9999):
        with pytest.raises(ul.InputError, match=r"missing by chance.*--partial-transitions"):
            ul.fit_tables(steps, features=features, discount=discount, unseen_unavailable=True)
    # The remedy: say where a replacement leads, and count the rest.
    known = pd.read_csv(moves).query("action == 'replace' or state >= 77")
    fit = ul.fit_tables(steps, features=features, discount=0.9999, partial=known)
    assert fit.nuisance is not None
    assert (np.abs(fit.weights - [9.7557, 2.6276]) < fit.std_errors).all()
