"""What a page shows first, what it folds away, and whether its pictures can be read."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import ulterior as ul
from ulterior.core.exports import html_table

SAVED = Path(__file__).parents[1] / "project/saved/version-2"


def new_axes():
    return Figure().add_subplot()


def opening_captions(page):
    """Return those of the pictures between the finding and the first table."""
    opening = page.partition('class="finding"')[2].partition("<table>")[0]
    return re.findall("<figcaption>(.*)</figcaption>", opening)


@pytest.fixture
def written(tmp_path):
    def write(result):
        ul.report.write_page(result, tmp_path / "page.html")
        return (tmp_path / "page.html").read_text("utf-8")

    return write


@pytest.fixture(scope="module")
def park(demo):
    return ul.load(demo / "park.fit")


@pytest.fixture(scope="module")
def muddier(park):
    return ul.analyse.what_if(park, scale={"mud": 2})


@pytest.mark.parametrize(
    ("name", "answer"),
    [("park", "reward"), ("machines", "Observed against fitted"), ("city/city", "flows")],
)
def test_a_fits_page_opens_with_its_answer_and_then_its_weights(demo, name, answer):
    page = (demo / f"{name}.html").read_text("utf-8")
    first, second = opening_captions(page)
    assert (answer in first, "weights" in second) == (True, True)
    assert page.count(f"<figcaption>{first}") == 1
    assert page.index("<table>") < page.index("Does it predict?")
    assert "Convergence" not in page


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("RandomFit", "distribution"),
        ("ForeseenDriftFit", "over time"),
        ("GroupFit", "weights"),
        ("MaxEntFit-one-shot", "weights"),
    ],
)
def test_where_the_weights_are_the_answer_they_open_the_page(written, name, answer):
    (caption,) = opening_captions(written(ul.load(SAVED / f"{name}.ul")))
    assert answer in caption


def test_a_fit_that_did_not_converge_shows_how_far_it_came(written):
    assert "Convergence" in written(replace(ul.load(SAVED / "MaxEntFit.ul"), converged=False))


def test_a_plan_opens_with_its_values_and_folds_its_long_table(written, park):
    page = written(ul.solve(park.mdp))
    assert "value" in opening_captions(page)[0]
    assert "<details><summary>The table (30 of 96 rows)</summary>" in page


def test_a_long_table_stays_open_where_there_is_no_picture(written):
    assert "<details>" not in written(ul.solve(ul.MDP(np.eye(20)[:, None], np.ones(20), horizon=2)))


def test_a_what_if_draws_its_own_changes(written, park, muddier):
    assert len(opening_captions(written(muddier))) == 2
    image = ul.report.plot_visits(muddier, ax=new_axes()).images[0]
    in_the_mud = park.mdp.states.index("r3c5", "state")
    assert image.get_array()[3, 5] == muddier.places["occupancy_change"][in_the_mud] < 0
    assert image.norm(0) == 0.5
    ax = ul.report.plot_shares(muddier, ax=new_axes())
    changes = [100 * muddier.change(label.get_text()) for label in ax.get_yticklabels()]
    np.testing.assert_allclose(ax.collections[1].get_offsets()[:, 0], changes)
    assert (len(changes), sum(changes)) == (4, pytest.approx(0, abs=1e-9))
    for plot in (ul.report.plot_visits, ul.report.plot_shares):
        with pytest.raises(ul.InputError, match="needs a what-if"):
            plot(park)


def test_an_interval_stands_under_its_figure_and_labels_stay_as_given():
    columns = {"name": ["-1"], "rise": ["-0.5"], "rise, 95%": ["-inf to 1e-05"], "note": ["a-<b>"]}
    cells = re.findall("<td[^>]*>(.*?)</td>", html_table(columns))
    assert cells == ["-1", "−0.5<br><small>−∞ to 1e−05</small>", "a-&lt;b&gt;"]


def test_a_users_column_keeps_its_name(written):
    columns = {"TRAIN_TT": [1], "to length_km": [2], "std_error": [3]}
    page = written(ul.analyse.Analysis(heading="A", statement="B", columns=columns))
    assert re.findall("<th [^>]*>(.*?)</th>", page) == ["TRAIN_TT", "to length_km", "std error"]


def test_long_labels_that_differ_at_their_ends_are_told_apart():
    names = tuple(f"minutes_of_waiting_at_the_station [class {n}]" for n in (1, 2))
    fit = ul.load(SAVED / "MaxEntFit.ul")
    fit = ul.maxent_irl(fit.mdp, np.eye(6)[:, :2].reshape(3, 2, 2), fit.demonstrations, names=names)
    labels = ul.report.plot_weights(fit, ax=new_axes()).get_yticklabels()
    assert [label.get_text()[-9:] for label in labels] == ["[class 1]", "[class 2]"]


def test_a_map_is_not_scaled_by_one_link_and_closes_in_on_a_local_change():
    city = ul.routes.generate_city(30, seed=0)
    usual = np.full(len(city.links), 10.0)
    one = np.arange(len(usual)) == 100

    def drawn(**links):
        flows = ul.routes.Flows({"link_id": city.links.values, **links}, {}, {})
        return ul.report.plot_flows(flows, city, ax=new_axes())

    assert drawn(flow=usual + 70 * one).figure.axes[1].get_xlim() == (0, 10)
    assert drawn(flow=1e-9 * usual + 70 * one).figure.axes[1].get_xlim() == pytest.approx((0, 7))
    (left, right), x = drawn(flow=usual, flow_change=-5.0 * one).get_xlim(), city.coordinates[:, 0]
    assert left <= x[city.tails[100]] <= right < left + np.ptp(x) / 2
