"""How the text of a cell becomes a number, or a date or time becomes seconds.

Most columns are read by one cast. Only those in which that fails are read again with care, for
decimal commas, separators of thousands and units.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import duckdb
import numpy as np

from ulterior.core.types import Floats, Ints

NOT_A_NUMBER = -sys.float_info.max
"""What stands for text that is no number. A blank gives NaN."""

_CELLS_JUDGED = 10_000
_WORDS_AS_NUMBERS = {"true": "1", "false": "0"}
_WORDS_AS_NUMBERS |= dict.fromkeys(["", "na", "n/a", "#n/a", "<na>", "null"], "nan")
_HALFWAY = 1000**0.5  # Between a number and its thousandfold, as a ratio.
_CURRENCY = "[€$£¥]"
_UNITS = (
    f"{_CURRENCY}|[mshg]|(?i:km|cm|mm|mi|ft|yd|ms|secs?|mins?|hrs?|kg|mg|lbs?|kwh|km/h|kph|mph|m/s"
    "|met(?:er|re)s?|miles?|feet|seconds?|minutes?|hours?|days?|years?|usd|eur|gbp|chf|°[cf]?)"
)
_SCALES = "[%‰kKM]|(?i:mn|bn|mio|thousand|million|billion|percent|pct)"
_WORD = r"\pL[\pL/²³]*\.?"
_QUANTITY = (
    rf"^([-+]?) ?({_CURRENCY}|(?:USD|EUR|GBP|CHF) )? ?([-+]?[.,]?[0-9](?:[0-9.,'' ]*[0-9])?"
    rf"(?:[eE][-+]?[0-9]+)?)( ?(?:{_UNITS}|{_SCALES})| {_WORD})?$"
)
_SPACED = "[-+]?[0-9]{1,3}([ ''][0-9]{3})+([.,][0-9]+)?"
# Neither numbers nor words: a dash for none, a spreadsheet's error, an accountant's negative, and a
# duration.
_PLACEHOLDER = re.compile(r"[-–—.?*/]+|#.+[!?]|\([0-9.,]+\)|(\d+ days? )?\d+:\d\d:[\d.]+")


class Marks(IntEnum):
    """What the commas and points of a number show."""

    NONE = 0
    COMMA_OR_THOUSANDS = 1  # 1,234
    POINT_OR_THOUSANDS = 2  # 1.234
    COMMA = 3  # 0,25
    POINT = 4  # 0.25
    COMMAS_GROUP = 5  # 1,234.5 or 1,234,567
    POINTS_GROUP = 6  # 1.234,5 or 1.234.567


_PATTERNS = {
    Marks.COMMA_OR_THOUSANDS: "[1-9][0-9]{0,2},[0-9]{3}",
    Marks.COMMA: "[0-9]*,[0-9]+([eE][-+]?[0-9]+)?",
    Marks.POINT_OR_THOUSANDS: r"[1-9][0-9]{0,2}\.[0-9]{3}",
    Marks.POINT: r"[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?",
    Marks.COMMAS_GROUP: r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?",
    Marks.POINTS_GROUP: r"[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]+)?",
}


class Numerals(NamedTuple):
    """A column read with care. A mark that may separate thousands is taken as the decimal one."""

    values: Floats
    marks: Ints
    units: Any


def may_group_by_points(cells: Iterable[str | None], semicolons: bool) -> bool:
    """Return whether a table's first cells leave it open that 1.234 is over a thousand."""
    texts = [cell.strip().lstrip("-") for cell in cells if cell]
    points = (text for text in texts if re.fullmatch(_PATTERNS[Marks.POINT], text))
    if not all(re.fullmatch(_PATTERNS[Marks.POINT_OR_THOUSANDS], text) for text in points):
        return False
    return semicolons or any(re.fullmatch("[0-9]+,[0-9]{1,2}", text) for text in texts)


def may_be_thousands(values: Floats) -> bool:
    """Return whether a column is like 512, 900, 1.024, whose fractions fit better as thousands."""
    sizes = np.abs(values[:_CELLS_JUDGED])
    whole = sizes[(sizes == np.trunc(sizes)) & (sizes > 0)]
    if not len(whole) or whole.max() >= 1000 or (usual := np.median(whole)) < _HALFWAY:
        return False
    fractions = np.abs(values[values != np.trunc(values)])
    fractions = fractions[~np.isnan(fractions)]
    return len(fractions) > 0 and 1 < fractions.min() <= usual / _HALFWAY


def quick_sql(column: str, is_text: bool, points_in_doubt: bool = False) -> str:
    """Return SQL for a column's cells as floats, if they are plain."""
    if not is_text:
        return f"coalesce({column}::DOUBLE, 'nan'::DOUBLE)"
    if points_in_doubt:
        plain = quick_sql(column, is_text)
        marked = f"contains({column}, ',') OR contains({column}, '.')"
        return f"CASE WHEN {marked} THEN {NOT_A_NUMBER!r} ELSE {plain} END"
    text = f"lower(trim({column}, ' \t\u00a0'))"
    # The cast alone would read the code 1_2 as twelve.
    cast = f"CASE WHEN NOT contains({column}, '_') THEN TRY_CAST({column} AS DOUBLE) END"
    # A look-up is quicker to plan than a CASE, which tells with hundreds of columns.
    place = f"list_position({[*_WORDS_AS_NUMBERS]}, coalesce({text}, ''))"
    word = f"({[*_WORDS_AS_NUMBERS.values()]}::DOUBLE[])[{place}]"
    return f"coalesce({cast}, {word}, {NOT_A_NUMBER!r})"


def careful(rows: duckdb.DuckDBPyRelation, column: str, *, hashed: bool = True) -> Numerals:
    """Return a column of text as numbers. Each unit is its text, or with `hashed` 0 or a hash."""
    tidy = f"trim(translate({column}, '−\u2019\u00a0\u202f\u2009\t', '-''    '))"
    parts = f"regexp_extract({tidy}, '{_QUANTITY}', ['sign', 'before', 'digits', 'after'])"
    rows = rows.project(
        f"{column} AS cell, CASE WHEN NOT regexp_full_match({column}, '[-+]?[0-9.,]*') "
        f"THEN {parts} END AS parts"
    )
    digits = "parts.sign || parts.digits"
    unit = "regexp_replace(trim(parts.before || parts.after), '(...)s$', '\\1')"
    # A space or an apostrophe shows that the other mark is the decimal one, as a leading 0 does.
    rows = rows.project(
        f"""cell, CASE WHEN parts IS NULL THEN '' ELSE {unit} END AS unit, CASE
        WHEN parts IS NULL THEN cell
        WHEN regexp_full_match({digits}, '{_SPACED}') THEN translate({digits}, ' ''', '')
        ELSE {digits} END AS digits"""
    )
    cases = " ".join(
        f"WHEN regexp_full_match(digits, '[-+]?{pattern}') THEN {marks:d}"
        for marks, pattern in _PATTERNS.items()
    )
    rows = rows.project(f"cell, unit, digits, (CASE {cases} ELSE 0 END)::TINYINT AS marks")
    plain = f"""CASE marks WHEN {Marks.COMMAS_GROUP:d} THEN replace(digits, ',', '')
        WHEN {Marks.POINTS_GROUP:d} THEN translate(digits, ',.', '.')
        ELSE replace(digits, ',', '.') END"""
    unit = "CASE WHEN unit = '' THEN 0 ELSE hash(unit) END" if hashed else "unit"
    value = f"coalesce(TRY_CAST({plain} AS DOUBLE), {quick_sql('cell', True)})"
    fetched = rows.project(f"{value} AS value, marks, {unit} AS unit").fetchnumpy()
    return Numerals(*map(np.asarray, fetched.values()))


def careful_columns(rows: duckdb.DuckDBPyRelation, columns: Sequence[str]) -> Numerals:
    """Return `careful` for several columns side by side, in one scan."""
    read = careful(rows.project(f"unnest([{', '.join(columns)}]) AS text"), "text")
    return Numerals._make(part.reshape(-1, len(columns)) for part in read)


def settle_marks(columns: Sequence[Numerals], points_in_doubt: bool) -> tuple[int, int] | None:
    """Read numbers such as 1,234 as the others show, or return the column and row in doubt."""
    counts = sum(np.bincount(column.marks, minlength=len(Marks)) for column in columns)
    seen = set(np.flatnonzero(counts).tolist())
    by_comma = bool(seen & {Marks.COMMA, Marks.POINTS_GROUP})
    by_point = bool(seen & {Marks.POINT, Marks.COMMAS_GROUP})
    # Whether each mark is shown to be the decimal one, and whether to separate thousands.
    comma = by_comma and not by_point, Marks.COMMAS_GROUP in seen and not by_comma
    may_be_point = by_point or not points_in_doubt
    point = may_be_point and not by_comma, Marks.POINTS_GROUP in seen and not by_point
    readings = {Marks.COMMA_OR_THOUSANDS: comma, Marks.POINT_OR_THOUSANDS: point}
    for unsure, (is_decimal, is_thousands) in readings.items():
        if is_decimal or unsure not in seen:
            continue
        for at, (values, marks, _) in enumerate(columns):
            if len(rows := np.flatnonzero(marks == unsure)) and not is_thousands:
                return at, int(rows[0])
            values[rows] = np.round(1000 * values[rows])
    return None


def is_scale(unit: str) -> bool:
    """Return whether a unit changes the size of a number, as % and k do."""
    return re.fullmatch(_SCALES, unit) is not None


def are_words(texts: Sequence[str], read: Numerals, *, units: bool) -> bool:
    """Return whether most of some filled cells are text. With `units`, "5 km" is a number.

    So is a number with any other word, if that is the only one: "1 low" and "2 high" are text.
    """
    words = {unit for unit in read.units if not re.fullmatch(f"|{_UNITS}|{_SCALES}", unit)}
    foreign = (words if len(words) > 1 else set()) if units else set(read.units) - {""}
    is_word = (read.values == NOT_A_NUMBER) | np.array([u in foreign for u in read.units], bool)
    counts = ~np.isnan(read.values) & np.array([not _PLACEHOLDER.fullmatch(t) for t in texts], bool)
    return bool(2 * np.sum(is_word & counts) > np.sum(counts))


TIME_OF_DAY = "a time of day"
# Forms are tried in turn, so the usual one in a long table comes first.
_CLOCKS = [" %H:%M:%S", " %H:%M", "", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_MORE_CLOCKS = [", %H:%M:%S", ", %I:%M:%S %p", " %H:%M:%S%z", " %H:%M:%S %z", " %H:%M:%S GMT"]
_BY_NAME = "%d %b ", "%d-%b-", "%d %B ", "%b %d, ", "%B %d, ", "%b %d ", "%B %d ", "%d%b"


def _parsed(dates: list[str], clocks: list[str] = _CLOCKS + _MORE_CLOCKS) -> str:
    forms = ", ".join(f"'{(date + clock).strip()}'" for clock in clocks for date in dates)
    return f"epoch(try_strptime(cell, [{forms}]))"


def _years(*forms: str) -> list[str]:
    return [form + year for form in forms for year in ("%y", "%Y")]


# The ways to read a column. Excel gives a time of day as one on the last day of 1899.
_READINGS = {
    "year first": """CASE WHEN regexp_matches(cell, '^[0-9]{4}[-/]') AND cell NOT LIKE '1899-12-31%'
        THEN epoch(TRY_CAST(cell || repeat('-01', (len(cell) <= 7)::INT) AS TIMESTAMPTZ)) END""",
    "year first, in another way": f"""CASE WHEN regexp_matches(cell, '^[0-9]{{4}}') THEN coalesce(
        {_parsed(["%Y.%m.%d", "%Y:%m:%d", "%Y%m%d"], _CLOCKS[:2])},
        {_parsed(["%Y-%m-%d", "%Y/%m/%d"], _CLOCKS[4:])},
        {_parsed(["%Y%m%dT%H%M%S"], ["Z", "", "%z"])}) END""",
    "a quarter": """CASE WHEN regexp_full_match(cell, '[0-9]{4}[- ]?[qQ][1-4]')
        THEN epoch(make_date(cell[:4]::INT, 3 * cell[-1]::INT - 2, 1)) END""",
    "a period": """CASE WHEN regexp_full_match(cell, '[0-9]{4}-..-../[0-9]{4}-..-..')
        THEN epoch(TRY_CAST(cell[:10] AS DATE)) END""",
    TIME_OF_DAY: f"""coalesce({_parsed([""], _CLOCKS[4:])} % 86400, CASE WHEN contains(cell, ':')
        THEN epoch(TRY_CAST(replace(cell, '1899-12-31 ', '') AS INTERVAL)) END)""",
    "a duration": """CASE WHEN regexp_matches(cell, ':|day')
        THEN epoch(TRY_CAST(cell AS INTERVAL)) END""",
    "a workbook's duration": """CASE WHEN cell LIKE '1899-12-31 %' OR cell LIKE '1900-%'
        THEN epoch(TRY_CAST(cell AS TIMESTAMP)) END""",
    "day first": _parsed(_years("%d/%m/", "%d.%m.", "%d-%m-")),
    "month first": _parsed(_years("%m/%d/", "%m-%d-")),
    "month by name": _parsed([*_years(*_BY_NAME), "%b %Y", "%B %Y", "%a, %d %b %Y"]),
}


def readings_as_time(rows: duckdb.DuckDBPyRelation, column: str, first: str) -> dict[str, Floats]:
    """Return a column in seconds, or NaN, under each reading that fits its `first` cell."""
    cells = rows.project(f"trim({column}::VARCHAR) AS cell")
    sample = cells.limit(1).select(duckdb.ConstantExpression(first.strip()).alias("cell"))
    fits = sample.project(", ".join(_READINGS.values())).fetchall()[0]
    return {
        name: np.asarray(cells.project(f"coalesce({sql}, 'nan'::DOUBLE) AS v").fetchnumpy()["v"])
        for (name, sql), value in zip(_READINGS.items(), fits, strict=True)
        if value is not None
    }
