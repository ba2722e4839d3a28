"""Numbers, dates and rows of totals, as people type them."""

import warnings

import numpy as np
import pandas as pd
import pytest

import ulterior as ul
from ulterior.io.tables.table import Table


@pytest.fixture
def table(tmp_path):
    def opened(*lines):
        (path := tmp_path / "table.csv").write_text("\n".join(lines), "utf-8")
        return Table(path, "test")

    return opened


def with_cells(table, cells):
    return table("id;x", *(f"{at};{cell}" for at, cell in enumerate(cells)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1\u00a0250,5", "2\u202f300", "830"], [1250.5, 2300, 830]),
        (["1 250.5", "−2 300 000", "1'000"], [1250.5, -2_300_000, 1000]),
        (["1,250.5", "2,300", "0.125"], [1250.5, 2300, 0.125]),
        (["1.250,5", "2.300", "1,5e3"], [1250.5, 2300, 1500]),
        (["1,234,567", "-2,300"], [1_234_567, -2300]),
        (["1.234.567", "2.300"], [1_234_567, 2300]),
        (["0,25", "1,234"], [0.25, 1.234]),
        (["1.234", "2.300", "0.125"], [1.234, 2.3, 0.125]),
    ],
)
def test_separators(table, cells, expected):
    read = with_cells(table, cells)
    assert not read.is_text("x")
    assert read.read(numbers=["x"]).numbers["x"].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "unit"),
    [
        (["1.5 km", "-2km", "0"], "km"),
        (["$1.50", "-$2", "$ 0"], r"\$"),
        (["1,50 €", "-2 €", "0 €"], "€"),
        (["1.5 lanes", "-2 lane", "0 lanes"], "lane"),
    ],
)
def test_one_unit_throughout_is_read_and_named(table, cells, unit):
    read = with_cells(table, cells)
    assert not read.is_text("x")
    assert read.is_text("x", units=False)
    with pytest.warns(UserWarning, match=f"in the unit '{unit}'"):
        assert read.read(numbers=["x"]).numbers["x"].tolist() == [1.5, -2, 0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5 km", "300 m"], "row 3: x is '300 m', but '1.5 km'"),
        (["300", "1.5 km"], "row 2: x is '300', but '1.5 km'"),
        (["5%", "6 %"], "without %"),
        (["5k", "6k"], "without k"),
        (["1,234", "5"], "row 2: in '1,234', the mark"),
        (["0.5", "1,234"], "row 3: in '1,234', the mark"),
        (["0,5", "1.234"], "row 3: in '1.234', the mark"),
        (["830", "2.000"], "row 3: in '2.000', the mark"),
        (["(1.5)", "(2)"], r"row 2: x is '\(1.5\)'"),
        (["1", "2", "3 4"], "row 4: x is '3 4'"),
        (["-", "-", "2"], "row 2: x is '-'"),
    ],
)
def test_a_doubtful_number_is_neither_guessed_nor_made_a_category(table, cells, message):
    read = with_cells(table, cells)
    assert not read.is_text("x")
    with pytest.raises(ul.InputError, match=message):
        read.read(numbers=["x"])


@pytest.mark.parametrize(
    "cells", [["1 low", "2 high"], ["3A", "4B"], ["18-24", "65+"], ["A1"], ["1_2"]]
)
def test_codes_that_hold_digits_are_categories(table, cells):
    assert with_cells(table, cells).is_text("x")


def test_a_point_is_decimal_unless_the_file_suggests_otherwise(table):
    assert table("id,x", "a,1.234").read(numbers=["x"]).numbers["x"].tolist() == [1.234]
    with pytest.raises(ul.InputError, match="could separate thousands"):
        table("unused\tx", "0,5\t1.234").read(numbers=["x"])


def test_accents_are_one_however_they_are_stored_but_case_is_not(table):
    with pytest.warns(UserWarning, match="'CAFÉ' and 'café' are two labels"):
        codes, labels = (
            with_cells(table, ["caf\u00e9", "cafe\u0301", "CAFÉ"]).read(["x"]).labels["x"]
        )
    assert (codes.tolist(), labels.find(["cafe\u0301"]).tolist()) == ([1, 1, 0], [1])


def test_a_header_is_found_below_a_row_that_groups_the_columns(tmp_path):
    (tmp_path / "changes.csv").write_text("Details,Values\nlink_id,length\n1,5\n")
    assert Table(tmp_path / "changes.csv", "changes").headers == ["link_id", "length"]


def test_a_thousand_is_not_taken_for_the_label_one(table):
    with pytest.raises(ul.InputError, match="row 3: x '1,000' could have decimals"):
        with_cells(table, ["1", "1,000"]).read(["x"])


@pytest.mark.parametrize(
    "rows",
    [
        ["1,1,5", "2,2,6", "Total,3,11"],
        ["1,1,5", "2,2,6", "", "TOTAL:,,12"],
        ["a,p,5", "b,q,6", "Grand total,,11"],
        ["a,p,5", "b,q,6", ",Sum,11"],
    ],
)
def test_a_last_row_of_totals_is_left_out_and_that_is_said(table, rows):
    read = table("id,node,x", *rows)
    with pytest.warns(UserWarning, match=f"row {len(rows) + 1} is a total") as said:
        counts = read.read(["id"]).n_rows, read.read(numbers=["x"]).numbers["x"].tolist()
    assert (counts, len(said)) == ((2, [5, 6]), 1)


@pytest.mark.parametrize(
    "rows",
    [
        ["1,1,5", "Subtotal,1,5", "2,2,6", "Total,3,11"],
        ["Total,,11", "a,p,5", "b,q,6"],
        ["a,p,5", "b,q,6", "Total,r,11"],
    ],
)
def test_a_row_that_may_be_a_total_is_refused(table, rows):
    with pytest.raises(ul.InputError, match="looks like a total"):
        table("id,node,x", *rows).read(["id"])


@pytest.mark.parametrize(
    "rows", [["none,0,0", "partial,1,0", "total,4,0"], ["total,1,1", "none,0,1", "total,1,2"]]
)
def test_total_may_be_a_label(table, rows):
    assert table("loss,x,y", *rows).read(["loss"]).n_rows == 3


def test_the_header_of_a_file_that_was_appended_is_no_row(table):
    assert list(
        table("state,action", "1,a", "state,action", "2,b").read(["state"]).labels["state"].labels
    ) == [1, 2]


ANYWHERE = ul.MDP(np.full((4, 1, 4), 0.25), horizon=9)


def steps_of(times, episodes=0):
    frame = pd.DataFrame({"episode": episodes, "step": times, "state": range(4), "action": 0})
    return frame.iloc[[2, 0, 3, 1]]


DAYS = pd.date_range("2026-01-30", periods=4)
CLOCKS = {
    "days": DAYS,
    "dates": DAYS.date,
    "months": pd.date_range("2025-12-31", periods=4, freq="ME"),
    "periods": pd.period_range("2025-11", periods=4, freq="M"),
    "working days": pd.bdate_range("2026-01-01", periods=4),
    "summer time": pd.date_range("2026-03-28", periods=4, tz="Europe/Paris"),
    "offsets": [
        "2026-01-01T12:00+02:00",
        "2026-01-01T11:00Z",
        "2026-01-01T07:00-05:00",
        "2026-01-01T13:00Z",
    ],
    "irregular": pd.to_datetime([0, 7, 9, 300], unit="s"),
    "milliseconds": DAYS[0] + pd.to_timedelta(range(4), "ms"),
    "durations": pd.to_timedelta([0, 13, 26, 39], "h"),
    "times of day": pd.date_range("2026-01-01 09:30", periods=4, freq="15min").time,
    "half days": ["11:00 AM", "12:00 PM", "1:00 PM", "2:00 PM"],
    "day first": DAYS.strftime("%d.%m.%Y"),
    "month first": DAYS.strftime("%m/%d/%y %H:%M"),
    "month by name": DAYS.strftime("%d %b %Y"),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_dates_and_times_are_steps(clock, tmp_path):
    frame = steps_of(CLOCKS[clock])
    frame.to_csv(tmp_path / "steps.csv")
    if clock in ("days", "dates", "times of day"):
        frame.to_excel(tmp_path / "steps.xlsx")
    for source in [frame, *tmp_path.iterdir()]:
        with warnings.catch_warnings(action="error", category=UserWarning):
            log = ul.read_steps(source, ANYWHERE)
        assert log.states.tolist() == log.steps.tolist() == [0, 1, 2, 3]


def test_a_missing_month_is_a_gap_and_each_episode_has_its_own_start():
    months = ["2026-01", "2026-02", "2026-03", "2026-05"]
    with pytest.warns(UserWarning, match="row 3: .* missing"):
        log = ul.read_steps(steps_of(months), ANYWHERE)
    assert (log.steps.tolist(), log.next_states.tolist()) == ([0, 1, 2, 4], [1, 2, -1, -1])
    assert ul.read_steps(steps_of(DAYS, [0, 0, 1, 1]), ANYWHERE).steps.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2026", "02/02/2026", "03/02/2026", "04/02/2026"], "the day or the month"),
        (["23:40", "23:50", "00:00", "00:10"], "after midnight"),
        (["2026-01-01", "soon", "2026-01-03", "2026-01-04"], "row 4: step is 'soon'"),
        (["2026-01-01", "2026-01-01", "2026-01-02", "2026-01-03"], "step 2026-01-01 twice"),
        (["2026-01-01", None, "2026-01-03", "2026-01-04"], "step is blank"),
    ],
)
def test_a_doubtful_time_is_refused(times, message):
    with pytest.raises(ul.InputError, match=message):
        ul.read_steps(steps_of(times), ANYWHERE)
