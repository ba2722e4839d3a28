"""A panel's plots and tables speak of its own variables, in their own units."""

import re
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

import ulterior as ul

matplotlib.use("agg")


@pytest.fixture(scope="module")
def fit(demo):
    return ul.load(demo / "machines.fit")


def test_the_demos_panel_is_recovered_from_the_readmes_model(demo, fit):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    assert re.search(r"```toml\n(.*?)```", readme, re.S)[1] == (demo / "machines.toml").read_text()
    assert (np.abs(fit.weights - [4, 0.8]) < 3 * fit.std_errors).all()


@pytest.mark.parametrize("along", [None, "price"])
def test_rates_are_drawn_along_a_variable_as_the_raw_table_has_it(demo, fit, along):
    rows = pd.read_csv(demo / "machines.csv").assign(hours=lambda rows: rows.hours // 100 * 100)
    ax = ul.report.plot_choice_rates(fit, "renew", along=along)
    assert (ax.get_xlabel(), ax.get_ylabel()) == (along or "hours", "rate of renew")
    rates = (rows.choice == "renew").groupby(rows[along or "hours"]).mean()
    np.testing.assert_allclose(ax.lines[0].get_xdata(), rates.index)
    drawn = dict(zip(*ax.containers[0].lines[0].get_data(), strict=True))
    alone = [value for value in drawn if value in rates.index]
    assert len(alone) >= 3
    np.testing.assert_allclose([drawn[value] for value in alone], rates[alone])


def test_a_mistyped_variable_is_named(fit):
    with pytest.raises(ul.InputError, match=r"along.*hours"):
        ul.report.plot_choice_rates(fit, along="horus")


def test_values_are_drawn_by_the_variables(fit):
    ax = ul.report.plot_grid(fit, "value")
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("hours", "price")
    values = ul.soft_value_iteration(fit.mdp).values
    for line, price in zip(ax.lines, (800, 1000, 1200), strict=True):
        states = fit.mdp.states.find([f"hours={at:g}, price={price}" for at in line.get_xdata()])
        np.testing.assert_allclose(line.get_ydata(), values[states])


def test_many_values_of_two_variables_make_a_heat_map(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"age": rng.integers(20, 40, 4000), "$town$": rng.choice(list("abcdefghij"), 4000)}
    rows |= {"episode": np.arange(4000), "action": rng.integers(2, size=4000)}
    states = {name: {"moves": "fixed"} for name in ("age", "$town$")}
    model = {"discount": 0.5, "states": states, "features": {"old": "age * (action == 1)"}}
    fit = ul.fit_panel(rows, model)
    ax = ul.report.plot_grid(fit, "value")
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("age", r"\$town\$")
    expected = 2 * np.logaddexp(0, fit.weights[0] * np.arange(20, 40))
    np.testing.assert_allclose(ax.collections[0].get_array(), np.tile(expected, (10, 1)))
    ul.report.write_page(fit, tmp_path / "page.html")


def test_tables_and_the_summary_have_the_variables(fit):
    places = ul.analyse.what_if(fit, change="price * 1.2").places
    for table in (places, ul.analyse.choice_rates(fit)):
        written = [
            f"hours={h:g}, price={p:g}" for h, p in zip(table["hours"], table["price"], strict=True)
        ]
        assert written == table["state"].tolist()
    assert "hours: 0 to 2,900, in 30 values; price: 800, 1,000 and 1,200" in fit.summary()
