"""pandas, Polars, Arrow, dictionaries and masked arrays agree on every value."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ulterior as ul
from ulterior.io.tables.table import Table

LONG = 2**60 + 1


def labels(source, name="x"):
    codes, known = Table(source, "test").read([name], blank_ok=[name]).labels[name]
    return [known[code] if code >= 0 else None for code in codes]


def numbers(source, name="x"):
    return Table(source, "test").read(numbers=[name], blank_ok=[name]).numbers[name]


def masked(values):
    filled = [values[0] if value is None else value for value in values]
    return np.ma.array(filled, mask=[value is None for value in values])


def keyed(make, column=lambda values: values):
    return lambda values: make({"key": range(len(values)), "x": column(values)})


HOLDERS = {
    "lists": keyed(dict),
    "masked": keyed(dict, masked),
    "Series": keyed(dict, lambda values: pd.Series(pd.array(values))),
    "Polars Series": keyed(dict, pl.Series),
    "Arrow arrays": keyed(dict, pa.array),
    "pandas": keyed(pd.DataFrame, pd.array),
    "objects": keyed(pd.DataFrame, lambda values: pd.Series(values, dtype=object)),
    "categories": keyed(pd.DataFrame, lambda values: pd.Categorical(np.array(values, object))),
    "index": lambda values: keyed(pd.DataFrame, pd.array)(values).set_index("x"),
    "Polars": keyed(pl.DataFrame),
    "lazy": keyed(pl.LazyFrame),
    "Arrow": keyed(pa.table),
    "stream": lambda values: keyed(pa.table)(values).to_reader(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_gives_the_same_values_and_the_same_blanks(holder):
    hold = HOLDERS[holder]
    for values in ([LONG, None, LONG + 1], [0.1, None, 2.5], ["007", None, "nan"]):
        assert labels(hold(values)) == values
    assert labels(hold([1.5, np.nan, 2.5])) == [1.5, None, 2.5]
    truths = ul.MDP(np.ones((1, 2, 1)), horizon=1, actions=[False, True]).actions
    assert truths.find(labels(hold([True, None, False]))[::2]).tolist() == [1, 0]
    np.testing.assert_array_equal(numbers(hold([0.1, None, 1e-300])), [0.1, np.nan, 1e-300])
    np.testing.assert_array_equal(numbers(hold([True, None, False])), [1, np.nan, 0])


@pytest.mark.parametrize("make", [dict, pd.DataFrame])
def test_a_rare_fraction_among_objects_is_not_rounded(make, tmp_path):
    tolls = np.array([0, 0.4, 2.6, *[0] * 5000], object)
    assert numbers(make({"x": tolls}))[:3].tolist() == [0, 0.4, 2.6]
    ul.io.write_table({"x": tolls}, tmp_path / "tolls.parquet")
    assert numbers(tmp_path / "tolls.parquet")[:3].tolist() == [0, 0.4, 2.6]
    assert numbers(make({"x": [Decimal("0.25"), 1]})).tolist() == [0.25, 1]


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_headers_that_differ_only_in_case_stay_apart(make):
    source = make({"T": [1], "t": [2]})
    assert (numbers(source, "T")[0], numbers(source, "t")[0]) == (1, 2)


def test_a_date_is_one_label_however_it_is_stored():
    day, known = dt.date(2026, 1, 31), ul.MDP([[[1]]], horizon=1, states=["2026-01-31"]).states
    for column in ([day], np.array([day], "M8[D]"), pd.to_datetime([day])):
        assert known.find(labels({"x": column})).tolist() == [0]


def test_a_dictionary_of_series_is_matched_by_index():
    states = pd.Series(["a", "b"])
    assert labels({"state": states, "x": states.iloc[::-1]}) == ["a", "b"]


def test_an_unused_column_of_any_type_does_no_harm():
    odd = [1j, 2j], [{"a": 1}, [2]], [b"\xff", b""], [object(), None], np.ones(2, ">f4")
    of_pandas = pd.period_range("2026", periods=2), pd.cut([1, 2], 2), pd.arrays.SparseArray([0, 1])
    of_polars = pl.Series([1, 2], dtype=pl.Int128), pl.Series([object(), 1], dtype=pl.Object)
    of_arrow = pa.array(np.ones(2, "f2")), pa.array([1, 2], pa.decimal256(50)), pa.nulls(2)
    for make, columns in [
        (dict, [*odd, np.ones((2, 3))]),
        (pd.DataFrame, odd + of_pandas),
        (pl.DataFrame, [*of_polars, [[1], []], [{"a": 1}, None]]),
        (pa.table, [*of_arrow, [[1], []], [b"\xff", b""]]),
    ]:
        for column in columns:
            assert numbers(make({"x": [1, 2], "other": column})).tolist() == [1, 2]


def test_a_list_in_a_cell_is_written_out_whole():
    route = np.arange(2000)
    for make in (dict, pd.DataFrame, pl.DataFrame, pa.table):
        assert Table(make({"x": [route, route[:1]]}), "test").texts("x")[0] == str(route.tolist())


def test_a_saved_row_number_is_no_feature(tmp_path):
    mdp = ul.MDP(np.eye(3)[:, None], discount=0.5)
    frame = pd.DataFrame({"state": [2, 0, 1], "x": [3.0, 1, 2]}, index=[7, 4, 9])
    frame.to_csv(tmp_path / "f.csv")
    frame.to_parquet(tmp_path / "f.parquet")
    frame.to_stata(tmp_path / "f.dta")
    frame.to_excel(tmp_path / "f.xlsx")
    again = pd.read_csv(tmp_path / "f.csv")
    counted = pl.from_pandas(frame).with_row_index()
    for source in [*tmp_path.iterdir(), again, frame.reset_index(), pa.table(frame), counted]:
        read = ul.read_features(source, mdp)
        assert (read.names, read.matrix.ravel().tolist()) == (("x",), [1, 2, 3])
    assert ul.read_features(frame.assign(index=[100, 104, 103]), mdp).names == ("x", "index")
    assert ul.read_features(frame.reset_index(), mdp, use=["index"]).names == ("index",)


def test_a_named_index_is_columns_even_where_pandas_saves_it_as_a_rule(tmp_path):
    frame = pd.DataFrame({"y": [1, 2, 3]}, pd.RangeIndex(10, 16, 2, name="x"))
    frame.to_parquet(tmp_path / "f.parquet")
    frame.to_feather(tmp_path / "f.feather")
    for source in [frame, frame.y, pa.table(frame), *tmp_path.iterdir()]:
        assert labels(source) == [10, 12, 14]


def test_an_index_without_a_name_is_asked_about():
    with pytest.raises(ul.InputError, match=r"rename_axis\('state'\)"):
        Table(pd.DataFrame({"x": [1]}, ["a"]), "features", ["state"])


def test_episodes_and_steps_in_an_index_are_used(shop):
    tables = {"transitions": shop.path("transitions"), "features": shop.path("features")}
    steps = pd.read_csv(shop.path("steps")).set_index(["episode", "step"]).iloc[::-1]
    fit = ul.fit_tables(steps, **tables, horizon=6)
    assert fit.as_json()["weights"] == shop.weights("--horizon", 6)


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("first", [1.5, np.nan])
@pytest.mark.parametrize(
    "x",
    [[3, -1, 3], [LONG, 0, 1], [-(2**63), 0, 1], [True, False, True], [0.1, np.nan, 2], "u1", "f4"],
    ids=str,
)
def test_numbers_in_memory_are_read_as_duckdb_reads_them(make, first, x, monkeypatch):
    x = np.array([0.1, 200, 3]).astype(x) if isinstance(x, str) else np.array(x)
    source, found = make({"w": np.array([0, first, 2]), "x": x.copy()}), []
    for _ in range(2):
        found.append((labels(source), numbers(source).copy()))
        numbers(source)[:] = 7  # What is read is the reader's own.
        monkeypatch.setattr("ulterior.io.tables.table.held_columns", lambda _: None)
    np.testing.assert_equal(*found)
    np.testing.assert_array_equal(source["x"], x)
