"""Whatever carries labels is matched by them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ulterior import InputError
from ulterior.core.arrays import as_floats
from ulterior.core.frames import same_rows
from ulterior.model.checking.alignment import by_header, by_label

AXES = {"state": ["a", "b", "c"], "action": ["go", "stay"]}
ONE = {"state": ["c", "a", "b"], "x": [3.0, 1.0, 2.0]}
WIDE = pd.DataFrame({"stay": [6, 2, 4], "go": [5, 1, 3]}, index=["c", "a", "b"])
LONG = WIDE.rename_axis(index="state", columns="action").stack().rename("x")


@pytest.mark.parametrize(
    "values",
    [
        {"c": 3, "a": 1, "b": 2},
        pd.Series([3, 1, 2], ["c", "a", "b"]),
        pd.Series([1, 2, 3]),
        pd.DataFrame(ONE),
        pd.DataFrame(ONE).sort_values("x"),
        pd.DataFrame(ONE).reset_index(),
        pd.DataFrame(ONE).set_index("state"),
        pd.DataFrame(ONE).set_index("state").rename_axis("zone"),
        pl.DataFrame(ONE),
        pa.table(ONE),
        [1, 2, 3],
    ],
)
def test_one_axis(values):
    assert list(by_label("x", values, AXES)) == [1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [
        WIDE,
        WIDE.to_dict("index"),
        WIDE.sort_index().reset_index(drop=True),
        pl.from_pandas(WIDE.reset_index(names="state")),
        LONG,
        LONG.swaplevel(),
        LONG.rename_axis([None, None]),
        LONG.to_dict(),
        LONG.reset_index(),
        LONG.reset_index("action"),
        pa.Table.from_pandas(LONG.reset_index().iloc[[3, 0, 5, 1, 2, 4]]),
        {"c": [5, 6], "a": [1, 2], "b": [3, 4]},
    ],
)
def test_two_axes(values):
    assert by_label("x", values, AXES).tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": 1, "b": 2}, "no value for state 'c'"),
        ({"a": 1, "b": 2, "cc": 3}, "no state 'cc'. Did you mean 'c'"),
        (pd.Series([1, 2, 3], ["a", "b", "a"]), "gives state 'a' twice"),
        (pd.Series([3, 1, 2]).sort_values(), "no state 1. To match by position"),
        (WIDE.rename(columns={"go": "run"}), "no action 'run'"),
        (LONG.iloc[1:], "no value for state 'c', action 'stay'"),
        (pl.DataFrame({"x": [1, 2]}), "2 entries for 3 states"),
    ],
)
def test_labels_that_do_not_match_are_named(values, message):
    with pytest.raises(InputError, match=message):
        by_label("x", values, AXES)


def test_a_default_index_that_could_be_labels_is_not_guessed_at():
    values, axes = pd.Series([10, 20, 30]), {"state": [2, 0, 1]}
    with pytest.raises(InputError, match="positions or the labels"):
        by_label("x", values, axes)
    assert by_label("x", values.rename_axis("state"), axes).tolist() == [30, 10, 20]


def test_what_is_not_given_is_filled():
    assert by_label("x", {"b": 7}, AXES, fill=0).tolist() == [0, 7, 0]
    assert by_label("x", {"b": 7.5}, AXES, fill=np.arange(3)).tolist() == [0, 7.5, 2]
    assert by_label("x", {}, AXES, fill=1).tolist() == [1, 1, 1]


def test_headers_are_matched_and_rows_left_alone():
    assert by_header("x", WIDE, "action", AXES["action"]).tolist() == [[5, 6], [1, 2], [3, 4]]


def test_arguments_about_the_same_rows_follow_the_first_index():
    go, stay, other = same_rows({"go": WIDE.go, "stay": WIDE.stay.sort_index(), "other": [1]})
    assert ((stay.to_numpy() - go.to_numpy()).tolist(), other) == ([1, 1, 1], [1])
    with pytest.raises(InputError, match="go and stay have different indexes"):
        same_rows({"go": WIDE.go, "stay": WIDE.stay.reset_index(drop=True)})


@pytest.mark.parametrize(
    "values",
    [
        np.ma.masked_equal([1, -99], -99),
        pd.Series([1, None], dtype="Int64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([1, pd.NA], dtype=object),
        pl.Series([1, None]),
        pa.chunked_array([[1, None]]),
        [1, None],
    ],
)
def test_every_kind_of_missing_number_is_nan(values):
    np.testing.assert_array_equal(as_floats("x", values), [1, np.nan])


@pytest.mark.parametrize("values", [[1 + 2j], np.array(["2026-01-01"], "M8[D]")])
def test_what_is_no_real_number_is_not_cast_to_one(values):
    with pytest.raises(InputError, match="array of numbers"):
        as_floats("x", values)
