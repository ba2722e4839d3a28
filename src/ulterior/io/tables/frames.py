"""Opens what another library holds or reads: frames, workbooks, Stata, SPSS, SAS and Feather."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import duckdb
import numpy as np
from numpy.typing import NDArray

from ulterior.core.database import from_columns
from ulterior.core.errors import InputError
from ulterior.core.formats import ARROW_STREAM, Format
from ulterior.core.frames import columns_of, columns_with_index, headers_of, is_pandas, plain_array
from ulterior.core.text import listing, name_key
from ulterior.core.types import Ints
from ulterior.io.tables.columns import family_of

# What DuckDB cannot take from Polars or Arrow, by the start of the type's name.
_FOREIGN = ("Object", "Int128", "UInt128", "Float16", "halffloat", "decimal256", "extension")
_NUMBERS = re.compile("bool|u?int(8|16|32)|int64|float(32|64)", re.IGNORECASE)
_TEXTS = re.compile("str|object|categor|enum|<U", re.IGNORECASE)
_FEW_TEXTS = 1000

FEW_ROWS = 100_000
"""Below this, DuckDB reads a frame on one thread."""


@dataclass(frozen=True)
class Opened:
    """A table's rows in DuckDB.

    Attributes:
        headers: Each column's name; None if the rows are all text, and the header is among them.
        value_labels: By position, the text that each of a column's numbers stands for.
    """

    rows: duckdb.DuckDBPyRelation
    headers: list[str] | None
    value_labels: dict[int, dict[float, str]] = field(default_factory=dict)


def open_frame(connection: duckdb.DuckDBPyConnection, frame: Any, name: str) -> Opened:
    """Return the columns of a frame or mapping. A named index comes first among them."""
    if hasattr(type(frame), "collect_schema"):  # Polars, lazy or not.
        frame = frame.lazy().collect()
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        frame = {header: frame[header] for header in frame.dtype.names}
    if isinstance(frame, Mapping):
        columns = columns_of(frame)
        rows = from_columns(connection, [values for _, values in columns], name)
        return Opened(rows, [str(header) for header, _ in columns])
    if is_pandas(frame):
        return _from_pandas(connection, frame.to_frame() if frame.ndim == 1 else frame)
    if hasattr(type(frame), "get_columns") or hasattr(type(frame), "rename_columns"):
        return _from_arrow(connection, frame)
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(f"{name} is a {type(frame).__name__}; give a file or a data frame.")
    # A stream can be read only once.
    stream = connection.register("stream", frame).table("stream")
    connection.execute("CREATE TEMP TABLE frame AS FROM stream")
    return Opened(connection.table("frame"), stream.columns)


def held_columns(source: Any) -> list[tuple[str, Any]] | None:
    """Return the headers and columns of a pandas or Polars frame, or of a mapping to arrays."""
    is_held = isinstance(source, Mapping) or hasattr(type(source), "get_columns")
    if not (is_held or (is_pandas(source) and source.ndim == 2)):
        return None
    columns = columns_with_index(source)
    if not all(hasattr(values, "dtype") and len(values.shape) == 1 for _, values in columns):
        return None
    if len(lengths := {len(values) for _, values in columns}) != 1 or 0 in lengths:
        return None
    return columns


class Texts(NamedTuple):
    """A column of text, as each cell's position among its `distinct` texts. A blank is ""."""

    codes: Ints
    distinct: list[str]


PlainColumn: TypeAlias = NDArray[Any] | Texts | None


def holds_numbers(values: Any) -> bool:
    """Return whether the type of one of the `held_columns` is a common one of numbers."""
    return bool(_NUMBERS.fullmatch(str(values.dtype)))


def plain_column(values: Any) -> PlainColumn:
    """Return one of the `held_columns` if it is all numbers, or short and of a few texts."""
    if holds_numbers(values):
        is_plain = is_pandas(values) and isinstance(values.dtype, np.dtype)  # Its blanks are NaN.
        array = values.to_numpy() if is_plain else plain_array(values)
        return array if array.dtype.kind in "biuf" else None
    if len(values) >= FEW_ROWS or not _TEXTS.match(str(values.dtype)):
        return None
    if is_pandas(values) and str(values.dtype) in ("str", "string"):
        codes, found = values.array.fillna("").factorize()
        texts = found.tolist()
    else:
        cells = values.to_list() if hasattr(values, "null_count") else plain_array(values).tolist()
        if not {*map(type, cells)} <= {str, type(None)}:
            return None
        position = {cell: at for at, cell in enumerate(dict.fromkeys(cells))}
        codes = np.fromiter(map(position.__getitem__, cells), np.int64, len(cells))
        texts = [cell or "" for cell in position]
    is_plain = len(texts) <= _FEW_TEXTS and "".join(texts).isprintable()
    return Texts(codes, texts) if is_plain else None


def _from_pandas(connection: duckdb.DuckDBPyConnection, frame: Any) -> Opened:
    import pandas as pd

    columns = columns_with_index(frame)
    plain = {f"c{at}": _plain(values) for at, (_, values) in enumerate(columns)}
    rows = connection.register("frame", pd.DataFrame(plain, copy=False)).table("frame")
    return Opened(rows, [header for header, _ in columns])


def _plain(column: Any) -> Any:
    """Return a pandas column without its index, and as objects unless DuckDB reads it exactly."""
    import pandas as pd

    kind = column.dtype
    if isinstance(kind, pd.CategoricalDtype):
        is_read = kind.categories.inferred_type == "string"
    elif isinstance(kind, np.dtype):
        is_read = kind.kind in "biufmM" and kind.isnative
    else:
        is_read = kind.kind in "biufM" and not isinstance(kind, pd.SparseDtype)
        is_read |= isinstance(kind, pd.StringDtype)
    if is_read:
        return column.array
    cells = np.asarray(column.array.astype(object))
    if len(cells) and isinstance(cells[0], np.ndarray):  # NumPy prints a long array with "...".
        cells = np.frompyfunc(lambda cell: np.asarray(cell).tolist(), 1, 1)(cells)
    return pd.Series(cells, dtype=object, copy=False)


def _from_arrow(connection: duckdb.DuckDBPyConnection, frame: Any) -> Opened:
    headers, columns = list(map(str, headers_of(frame))), {}
    is_polars = hasattr(frame, "get_columns")
    for at, (_, column) in enumerate(columns_of(frame)):
        if any(kind in str(column.dtype if is_polars else column.type) for kind in _FOREIGN):
            cells = column.to_list() if is_polars else column.to_pylist()
            column = [None if cell is None else str(cell) for cell in cells]
        columns[f"c{at}"] = column
    if not is_polars and (note := (frame.schema.metadata or {}).get(b"pandas")):
        for title, (start, step) in counted_indexes(note, len(frame)).items():
            if title not in headers:
                columns[f"c{len(headers)}"] = start + step * np.arange(len(frame))
                headers.append(title)
    plain = type(frame)(columns) if is_polars else type(frame).from_pydict(columns)
    return Opened(connection.register("frame", plain).table("frame"), headers)


def counted_indexes(note: bytes, n_rows: int | None = None) -> dict[str, tuple[int, int]]:
    """Return the start and step of each named index that pandas saved as a rule, not a column."""
    rules = [each for each in json.loads(note).get("index_columns", []) if isinstance(each, dict)]
    return {
        str(rule["name"]): (rule["start"], rule["step"])
        for rule in rules
        if rule.get("name") is not None
        and n_rows in (None, len(range(rule["start"], rule["stop"], rule["step"])))
    }


ROWS_SEARCHED_FOR_HEADER = 50
# In a sheet's XML: a cell that holds an error other than #N/A, and a formula with no saved value.
_ERROR = re.compile(rb""" t="e"(?=[^>]*>(?:<f[^>]*/>|<f[^<]*</f>)?<v>#(?!N/A))""")
_UNCALCULATED = re.compile(rb"""(<c r="\w+")(?: s="\d+")?><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>""")
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")


def open_workbook(
    connection: duckdb.DuckDBPyConnection, path: Path, role: str, required: Collection[set[str]]
) -> Opened:
    """Return the cells of the sheet called `role`, or of the only one with the `required` headers.

    Each of `required` is the names, as `name_key` gives them, that one column may have.
    """
    import fastexcel

    def cells(sheet: str, kind: Any, most: int | None = None) -> duckdb.DuckDBPyRelation | None:
        read = book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=most, dtypes=kind)
        return connection.from_arrow(read) if read.width else None

    def headers_in(top: duckdb.DuckDBPyRelation) -> int:
        rows = [{name_key(cell or "") for cell in row} for row in top.fetchall()]
        return max(sum(bool(names & row) for names in required) for row in rows)

    try:
        book = fastexcel.read_excel(_with_errors_as_text(path))
        sheets = [name for name in book.sheet_names if name_key(name) == role]
        free = [name for name in book.sheet_names if name_key(name) not in family_of(role)]
        if len(sheets := sheets or free or book.sheet_names) > 1:
            tops = {name: cells(name, "string", ROWS_SEARCHED_FOR_HEADER) for name in sheets}
            found = {name: headers_in(top) for name, top in tops.items() if top is not None}
            sheets = [name for name in found if found[name] == max(found.values())] or sheets[:1]
        if len(sheets) > 1:
            raise InputError(
                f"{path}: the sheets {listing(map(repr, sheets))} could each be the {role} table. "
                f"Call the one that is meant {role!r}, or save it alone."
            )
        texts, numbers = cells(sheets[0], "string"), cells(sheets[0], "float")
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read the workbook {path}: {str(error).splitlines()[0]}."
        ) from error
    if texts is None or numbers is None:
        raise InputError(f"{path} is empty.")
    return Opened(_exact_texts(connection, texts, numbers), None)


def _with_errors_as_text(path: Path) -> Path | bytes:
    """Return a workbook in which a failed formula is text, where fastexcel would give a blank."""
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return path
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(copy := io.BytesIO(), "w") as marked:
        for name in book.namelist():
            part = _ERROR.sub(b' t="str"', book.read(name))
            marked.writestr(name, _UNCALCULATED.sub(rb'\1 t="str"><v>#UNCALCULATED!</v></c>', part))
    return copy.getvalue()


def _exact_texts(
    connection: duckdb.DuckDBPyConnection,
    texts: duckdb.DuckDBPyRelation,
    numbers: duckdb.DuckDBPyRelation,
) -> duckdb.DuckDBPyRelation:
    """Read as text, a number keeps nine decimals; read as a number, the text 007 becomes 7.

    So a cell is its text, unless that is a shortened number. Long ids that were stored as numbers
    get back their exponent, by which they are known to have been rounded.
    """
    width = len(texts.columns)
    for name, rows in {"t": texts, "n": numbers}.items():
        rows.project(", ".join(f"#{at + 1} AS {name}{at}" for at in range(width))).create(name)
    both = connection.sql("FROM t POSITIONAL JOIN n")
    long = [f"abs(n{at}) >= 1e16" for at in range(width)]
    stored = [f"bool_and(t{at} = printf('%.0f', n{at})) FILTER ({long[at]})" for at in range(width)]
    exact = [
        f"CASE WHEN TRY_CAST(t{at} AS DOUBLE) <> n{at} OR {long[at] if is_rounded else 'false'} "
        f"THEN n{at}::VARCHAR ELSE t{at} END AS c{at}"
        for at, is_rounded in enumerate(both.aggregate(", ".join(stored)).fetchall()[0])
    ]
    both.project(", ".join(exact)).create("sheet")
    connection.execute("DROP TABLE t; DROP TABLE n")
    return connection.table("sheet")


def open_statistical(connection: duckdb.DuckDBPyConnection, path: Path, kind: Format) -> Opened:
    """Return a Stata, SPSS or SAS file, with the value labels of each column that they cover."""
    import pyreadstat

    try:
        columns, about = getattr(pyreadstat, f"read_{kind}")(str(path), output_format="dict")
    except (pyreadstat.ReadstatError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    value_labels = {}
    for at, (header, values) in enumerate(columns.items()):
        texts = about.variable_value_labels.get(header, {})
        seen = {v for v in values if v not in (None, "") and v == v} if texts else ()
        if seen and len({texts.get(value) for value in seen} - {None}) == len(seen):
            texts = {value: texts[value] for value in seen}
            # Codes that are text, or that stand for other numbers, are of no use as numbers.
            if all(isinstance(code, str) or _NUMBER.fullmatch(texts[code]) for code in texts):
                columns[header] = [texts.get(value) for value in values]
            else:
                value_labels[at] = texts
        elif about.readstat_variable_types[header] == "float":
            singles = np.array(values, np.float32)  # As a double, the label 0.1 would gain digits.
            columns[header] = singles if (singles % 1 > 0).any() else values
    return replace(open_frame(connection, columns, str(path)), value_labels=value_labels)


def pyarrow_for(reason: str) -> Any:
    """Return pyarrow, which few files need; or give the reason why this one does."""
    try:
        import pyarrow as pa  # type: ignore[import-untyped]
    except ImportError as error:
        raise InputError(f"{reason}. To read it: pip install pyarrow.") from error
    return pa


def open_feather(connection: duckdb.DuckDBPyConnection, path: Path) -> Opened:
    """Return a Feather file, or Arrow's stream format."""
    pa = pyarrow_for(f"{path} is a Feather file")
    from pyarrow import feather

    try:
        with path.open("rb") as file:
            is_stream = file.read(4) == ARROW_STREAM
        table = pa.ipc.open_stream(path).read_all() if is_stream else feather.read_table(path)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read the Feather file {path}: {error}.") from error
    return open_frame(connection, table, str(path))
