"""Files as other tools write them."""

import gzip
import pickle
import sqlite3
import sys

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyreadstat
import pytest

import ulterior as ul
from ulterior.io.tables.table import Table

NAMES = ["steps", "transitions", "features"]
WRITERS = {
    "xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
    "dta": lambda frame, path: frame.to_stata(path),
    "coded.dta": lambda frame, path: frame.astype(
        {name: pd.CategoricalDtype(frame[name].unique()) for name in frame.select_dtypes("str")}
    ).to_stata(path),
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
    "feather": lambda frame, path: frame.to_feather(path),
    "arrow": lambda frame, path: pl.from_pandas(frame).write_ipc(path, compression="zstd"),
    "arrows": lambda frame, path: pl.from_pandas(frame).write_ipc_stream(path),
    "csv.gz": lambda frame, path: frame.to_csv(path, quoting=1),
    "data": lambda frame, path: frame.to_parquet(path),
}


def fitted(steps, transitions, features):
    fit = ul.fit_tables(steps, transitions=transitions, features=features, horizon=6)
    return fit.as_json()["weights"]


def column(source, name):
    codes, labels = Table(source, "test").read([name], blank_ok=[name]).labels[name]
    return [labels[code] if code >= 0 else None for code in codes]


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_what_csv_gives(shop, suffix, tmp_path):
    paths = [tmp_path / f"{name}.{suffix}" for name in NAMES]
    for name, path in zip(NAMES, paths, strict=True):
        WRITERS[suffix](pd.read_csv(shop.path(name)), path)
    assert fitted(*paths) == shop.weights("--horizon", 6)


def test_a_sheet_is_found_by_its_name_or_its_headers(shop, tmp_path):
    def book(**sheets):
        with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
            pd.DataFrame().to_excel(writer, sheet_name="Empty")
            pd.DataFrame({"Notes": ["Collected in May"]}).to_excel(writer, sheet_name="About")
            for sheet, name in sheets.items():
                pd.read_csv(shop.path(name)).to_excel(writer, sheet_name=sheet, index=False)
        return path

    path = book(Steps="steps", Moves="transitions", features="features")
    assert fitted(path, path, path) == shop.weights("--horizon", 6)
    with pytest.raises(ul.InputError, match=r"sheets 'May' and 'June'.*meant 'steps'"):
        ul.io.read_log(book(May="steps", June="steps"), discount=0.9)


def test_a_workbook_keeps_every_digit_and_every_zero(tmp_path):
    book, fine = openpyxl.Workbook(), [1 / 3, 1e-12, -123456.789012345]
    rows = zip(fine, ["007", 7, "NA"], [str(2**60 + n) for n in range(3)], [1e18] * 3, strict=True)
    for row in [["Title"], [], ["x", "code", "id", "rounded"], *rows]:
        book.active.append(row)
    book.save(path := tmp_path / "book.xlsx")
    assert Table(path, "test").read(numbers=["x"]).numbers["x"].tolist() == fine
    assert column(path, "code") == ["007", "7", "NA"]
    assert column(path, "id") == [2**60, 2**60 + 1, 2**60 + 2]
    with pytest.raises(ul.InputError, match=r"row 4: .*spreadsheet rounded"):
        column(path, "rounded")


def test_value_labels_name_labels_and_leave_numbers_alone(tmp_path):
    frame = pd.DataFrame({"arm": [2, 1, 2], "reward": [0, 1, 1], "age": [30, 99, np.nan]})
    texts = {"arm": {1: "red", 2: "blue"}, "reward": {0: "no", 1: "yes"}, "age": {99: "very old"}}
    pyreadstat.write_sav(
        frame.assign(propensity=0.5), path := tmp_path / "log.sav", variable_value_labels=texts
    )
    log = ul.io.read_bandit_log(path)
    assert log.arms.values[log.actions].tolist() == ["blue", "red", "blue"]
    assert (log.rewards.tolist(), column(path, "age")) == ([0, 1, 1], [30, 99, None])


def test_feather_without_arrow_names_what_to_install(tmp_path, monkeypatch):
    pd.DataFrame({"x": [1]}).to_feather(path := tmp_path / "x.feather")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ul.InputError, match="pip install pyarrow"):
        Table(path, "test")


FRAME = pd.DataFrame({"state": [0], "action": [0]})


@pytest.mark.parametrize(
    ("name", "write", "said"),
    [
        ("a.json", FRAME.to_json, "a JSON file"),
        ("a.csv", lambda path: FRAME.to_json(path, orient="records", lines=True), "a JSON file"),
        ("a.jsonl.gz", lambda path: FRAME.to_json(path), "a JSON file"),
        ("a", lambda path: path.write_bytes(pickle.dumps(FRAME)), "a Python pickle"),
        ("a.npy", lambda path: np.save(path, FRAME), "a NumPy file"),
        ("a.html", FRAME.to_html, "XML or HTML"),
        ("a.csv.zip", FRAME.to_csv, "a zip archive"),
        ("a.csv.bz2", FRAME.to_csv, "a compressed archive"),
        (
            "a",
            lambda path: sqlite3.connect(path).execute("CREATE TABLE t(x)").connection.close(),
            "a database",
        ),
        ("a.csv", lambda path: FRAME.to_csv(path, encoding="utf-16"), "not UTF-8"),
        ("a.csv", lambda path: path.write_bytes(gzip.compress(b"state,action")), "gzip"),
        ("a.xlsx", FRAME.to_csv, "Cannot read the workbook"),
        ("a.dta", FRAME.to_csv, "Cannot read"),
        ("a.feather", FRAME.to_csv, "Cannot read the Feather file"),
        ("a.parquet", FRAME.to_csv, "Cannot read"),
    ],
)
def test_any_other_file_is_named_for_what_it_is(tmp_path, name, write, said):
    write(tmp_path / name)
    with pytest.raises(ul.InputError, match=said):
        Table(tmp_path / name, "steps", ["state", "action"])


def test_a_folder_gives_the_rows_that_arrow_reads(tmp_path):
    folder = tmp_path / "day=outside" / "[log]"
    rows = {"n": range(12), "day": [1, 2, 10] * 4, "site": ["a/b", "c d", None, "007"] * 3}
    pyarrow.dataset.write_dataset(
        pa.table(rows),
        folder,
        format="parquet",
        partitioning=["day", "site"],
        partitioning_flavor="hive",
    )
    for at, file in enumerate(sorted(folder.rglob("*.parquet"))[:2]):
        file.rename(file.with_name(["000000_0", "part.pq"][at]))
    (folder / "_temporary").mkdir()
    (folder / "_SUCCESS").touch()
    for hidden in ("_temporary/part.parquet", ".part.parquet"):
        pd.DataFrame({"n": [99]}).to_parquet(folder / hidden)
    expected = pyarrow.dataset.dataset(
        folder.rename(tmp_path / "plain"), partitioning="hive"
    ).to_table()
    (tmp_path / "plain").rename(folder)
    read = {name: column(folder, name) for name in rows}
    assert pa.table(read).sort_by("n").to_pydict() == expected.sort_by("n").to_pydict()
    assert read["day"] == sorted(read["day"])
    assert not Table(next(folder.rglob("part.pq")), "test").has("day")


def test_a_folder_is_read_in_natural_order_at_the_widest_type(tmp_path):
    parts = {
        2: {"x": np.array([2**24 + 1]), "id": [1]},
        9: {"id": ["b"], "x": np.array([0.5], np.float32)},
        10: {"x": [0.1], "id": [3], "late": [True]},
        11: {"x": np.array([1], np.int8), "id": [4]},
    }
    for number, part in parts.items():
        pd.DataFrame(part).to_parquet(tmp_path / f"part-{number}.parquet")
    (tmp_path / "README.md").write_text("Notes")
    assert column(tmp_path, "x") == [2**24 + 1, 0.5, 0.1, 1]
    assert column(tmp_path, "id") == ["1", "b", "3", "4"]
    assert column(tmp_path, "late") == [None, None, "true", None]
    (tmp_path / "part-12.csv").write_text("x,id\n1,5\n")
    with pytest.raises(ul.InputError, match=r"part-12\.csv is not a Parquet file"):
        Table(tmp_path, "test")


def test_workers_share_out_a_folder_that_is_partitioned_by_trip(tmp_path):
    network = ul.routes.Network.of(["a", "b"], ["b", "a"])
    pd.DataFrame({"trip_id": np.repeat(range(12), 2), "link_id": [0, 1] * 12}).to_parquet(
        tmp_path, partition_cols=["trip_id"]
    )
    shards = [load(network).ids.tolist() for load in ul.io.open_trips(tmp_path, network).loaders(3)]
    assert shards == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def log_with(tmp_path, notes, suffix="csv"):
    rows = [f"a,{n % 2},0.5,{notes.get(n, 'ok')}" for n in range(30_000)]
    text = "\n".join(["arm,reward,propensity,note", *rows, ""])
    with pa.output_stream(path := tmp_path / f"log.{suffix}") as file:  # Compressed by its suffix.
        file.write(text.encode())
    return path


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "csv.zst"])
@pytest.mark.parametrize(
    "notes",
    [
        {3: '"see ticket'},
        {3: '"see" ticket'},
        {25_000: '"see ticket'},
        {29_990: '"see ticket'},
        {25_000: '"see ticket', 25_001: 'pipe of 5"'},
        {25_000: '"see ticket', 25_500: 'pipe of 5"'},
        {25_000: '"see ticket', 26_000: '"well, quoted"'},
    ],
)
def test_a_stray_quote_is_refused_at_its_row(tmp_path, notes, suffix):
    with pytest.raises(ul.InputError, match=f"row {min(notes) + 2}: a quote"):
        ul.io.read_bandit_log(log_with(tmp_path, notes, suffix))


def test_an_open_quote_after_an_inch_mark_is_refused(tmp_path):
    path = log_with(tmp_path, {})
    path.write_text(path.read_text() + '5" arm,1,0.5,"see ticket\n' + "a,1,0.5,ok\n" * 100)
    with pytest.raises(ul.InputError, match="quote"):
        ul.io.read_bandit_log(path)


@pytest.mark.parametrize(
    "note", ['pipe of 5"', '"a ""b"", c"', '"Dear all,\nyes, no, maybe, later\n\nThanks"']
)
def test_quotes_that_are_in_order_lose_no_row(tmp_path, note):
    assert len(ul.io.read_bandit_log(log_with(tmp_path, {3: note, 25_000: note}))) == 30_000


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "csv.zst"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("within", ["\n", "\r\n", "\r"])
def test_a_quoted_line_break_may_be_of_any_kind(tmp_path, suffix, end, within):
    lines = [f'id,"a{within}b"', f'1,"x{within}y"', "2,z\x01", ""]
    with pa.output_stream(path := tmp_path / f"notes.{suffix}") as file:
        file.write(end.join(lines).encode())
    table = Table(path, "test")
    assert [*map(table.texts, table.headers)] == [["1", "2"], [f"x{within}y", "z\x01"]]


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.zst"])
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = log_with(tmp_path, {}, suffix)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ul.InputError, match="damaged or cut short"):
        ul.io.read_bandit_log(path)


def test_a_lack_of_memory_is_not_blamed_on_the_file(shop, monkeypatch):
    def starved(*_):
        raise duckdb.OutOfMemoryException("Out of Memory Error: failed to allocate")

    monkeypatch.setattr(Table, "_fetch", starved)
    with pytest.raises(MemoryError):
        ul.read_mdp(shop.path("transitions"), discount=0.9)
