"""Every result has a summary and a table, and opens again as it was saved."""

import numpy as np
import pytest
from routes.oracles import WITH_TURNS, random_network

import ulterior as ul
from ulterior.routes import Demand, RouteModel

MODEL = RouteModel.of(random_network(0), WITH_TURNS)
DEMAND = Demand(("link", "node"), np.array([0, 1]), np.array([4, 5]), np.array([2.5, 3.0]))
RESULTS = {
    "u_turn": lambda: MODEL,
    "The demand is 5.5, over 2 origin-destination pairs": lambda: DEMAND,
    "The busiest link, ": lambda: MODEL.flows(DEMAND),
    "The flow changes most on link": lambda: (
        MODEL.changed(close=9).flows(0, 3).compared_with(MODEL.flows(0, 3))
    ),
    "5 trips": lambda: MODEL.sample(0, 3, 5, seed=0),
    "Overlap": lambda: MODEL.score(MODEL.sample(0, 3, 5, seed=0)),
}


@pytest.mark.parametrize("said", RESULTS)
def test_a_result_opens_as_it_was_saved(said, tmp_path):
    result = RESULTS[said]()
    result.save(tmp_path / "result.ul")
    opened = ul.load(tmp_path / "result.ul")
    assert type(opened) is type(result)
    assert said in opened.summary()
    assert opened.summary() == result.summary()
    np.testing.assert_equal(opened.table(), result.table())
    ul.report.write_page(opened, tmp_path / "page.html")
    assert result.title() in (tmp_path / "page.html").read_text("utf-8")


def test_the_table_of_a_demand_reads_back():
    np.testing.assert_equal(vars(ul.io.read_demand(DEMAND.table(), MODEL.network)), vars(DEMAND))


def test_the_table_of_a_model_has_its_weights():
    assert dict(zip(*MODEL.table().values(), strict=True)) == WITH_TURNS


def test_a_demand_keeps_its_other_columns():
    table = DEMAND.table()
    count = len(table["demand"])
    more = {"income": np.arange(count) + 0.5, "hour": np.resize(["peak", "night"], count)}
    demand = ul.io.read_demand(table | more, MODEL.network)
    np.testing.assert_equal(demand.columns, more)
    np.testing.assert_equal(demand.table(), table | more)
