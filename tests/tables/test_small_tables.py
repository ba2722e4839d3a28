"""Small tables share a database, and plain columns in memory need no query: neither may show."""

import gc
import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ulterior as ul
from ulterior.core.database import connect_shared
from ulterior.io.tables.table import Table

N_TABLES = 100
LONG = 2**60 + 1
WORDS = [
    "bus",
    "Bus",
    "car",
    "car ",
    "é",
    "e\u0301",
    "'=1",
    "a",
    "b",
    "Total",
    "sum:",
    "",
    " ",
    None,
]
NUMERALS = ["7", "007", "7.0", "-1", "0.5", "1.000", "NA", "TRUE", "true", "1.2E+18", "#REF!", None]


def random_column(rng, n_rows):
    def of(cells, kind):
        return rng.choice(rng.choice(np.array(cells, kind), 3), n_rows)

    return [
        of([0, 1, 2, -5, LONG, -(2**63), 2 - 2**63, 2**63 - 1], np.int64),
        of([0, 1, 200], rng.choice(["u1", "i2", "u4", "u8", "?"])),
        of([0, 1, 0.1, -2.5, np.nan, np.inf, -np.finfo("f4").max], rng.choice(["f4", "f8"])),
        of(WORDS, object),
        of(NUMERALS, object),
        of([*WORDS, *NUMERALS], object),
    ][rng.integers(6)]


def as_polars(columns):
    cells = {
        name: each.tolist() if each.dtype == object else each for name, each in columns.items()
    }
    return pl.DataFrame(cells)


def texts_in(columns):
    return [name for name, each in columns.items() if each.dtype == object]


def as_categories(columns):
    return pd.DataFrame(columns).astype(dict.fromkeys(texts_in(columns), "category"))


def as_nullable(columns):
    return pd.DataFrame(columns).astype(dict.fromkeys(texts_in(columns), "string"))


def outcome(source, labels, numbers, blank_ok):
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            table = Table(source, "test")
            read = table.read(labels, numbers, blank_ok=blank_ok)
            found = [
                {
                    name: (codes.tolist(), repr(of.values))
                    for name, (codes, of) in read.labels.items()
                },
                {name: repr(values.tolist()) for name, values in read.numbers.items()},
                [read.place(row) for row in range(read.n_rows)],
                [table.is_text(name) for name in numbers],
            ]
        except ul.InputError as error:
            found = str(error)
    return found, [str(each.message) for each in said]


@pytest.mark.parametrize("make", [dict, pd.DataFrame, as_categories, as_nullable, as_polars])
def test_columns_in_memory_give_the_results_and_errors_that_queries_do(make, monkeypatch):
    rng, scan, scans, n_read = np.random.default_rng(0), Table._scan, [], 0
    monkeypatch.setattr(Table, "_scan", lambda *given: scans.append(1) or scan(*given))
    for _ in range(N_TABLES):
        n_rows = rng.integers(1, 6)
        columns = {name: random_column(rng, n_rows) for name in "abc"}
        used = [name for name in columns if rng.random() < 0.6] or ["b"]
        labels = [n for n in used if (columns[n].dtype.kind in "iuO") == (rng.random() < 0.9)]
        asked = labels, [name for name in used if name not in labels], used * (rng.random() < 0.7)
        scans.clear()
        direct = outcome(make(columns), *asked)
        if scans:
            continue
        n_read += 1
        with monkeypatch.context() as patch:
            patch.setattr("ulterior.io.tables.table.held_columns", lambda _: None)
            assert outcome(make(columns), *asked) == direct, columns
    assert n_read > N_TABLES / 4


def own_labels(number):
    texts = [f"{number}-{row}" for row in range(5)]
    codes, labels = Table({"x": texts}, "test").read(["x"]).labels["x"]
    return labels.values[codes].tolist() == texts


def test_threads_read_their_own_tables():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(own_labels, range(24)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_new_tables_and_those_that_were_open():
    table = Table({"x": ["bus", "car"]}, "test")

    def read():
        assert own_labels(1)
        assert list(table.read(["x"]).labels["x"].labels) == ["bus", "car"]

    read()
    (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0
    read()


def test_nothing_of_a_table_is_left_in_the_shared_database(tmp_path):
    def held():
        gc.collect()
        return (
            connect_shared().sql("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall()
        )

    before, path = held(), tmp_path / "table.csv"
    for word in "bus", "car":  # Of the same size, and perhaps of the same time.
        path.write_text(f"x,y\n{word},1\n")
        assert list(Table(path, "test").read(["x"]).labels["x"].labels) == [word]
    assert held() <= before
    made = "SELECT table_name FROM duckdb_tables() UNION SELECT type_name FROM duckdb_types()"
    assert not [name for (name,) in connect_shared().sql(made).fetchall() if "survey" in name]


@pytest.mark.parametrize("n_blank", [0, 9_999, 10_000, 12_000])
def test_a_column_is_judged_by_its_first_filled_cells(n_blank, tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y,z\n" + "1,,\n" * n_blank + "1,bus,2\n" * 3)
    table = Table(path, "test")
    assert [table.is_text(name) for name in "xyz"] == [False, True, False]


class Stream:
    """A table that can be read only as Arrow's stream, and that knows its shape."""

    shape = (1, 1)

    def __init__(self, word):
        self.__arrow_c_stream__ = pa.table({"x": [word]}).__arrow_c_stream__


def test_small_streams_are_kept_apart():
    tables = [Table(Stream(word), "test") for word in ("bus", "car")]
    assert [table.read(["x"]).labels["x"].labels[0] for table in tables] == ["bus", "car"]
