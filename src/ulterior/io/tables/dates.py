"""How dates and times become numbers, and those numbers steps."""

from typing import NamedTuple

import duckdb
import numpy as np

from ulterior.core.types import Bools, Floats, Ints

DAY = 86_400.0
TIME_OF_DAY = "a time of day"
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_BY_NAME = "%d %b ", "%d-%b-", "%d %B ", "%b %d, ", "%B %d, ", "%b %d ", "%B %d ", "%d%b"
_SLACK = 0.15  # Of a step: months differ in length, clocks change for summer, and loggers drift.


def _parsed(dates: list[str], clocks: list[str] = _CLOCKS) -> str:
    forms = ", ".join(f"'{(date + clock).strip()}'" for date in dates for clock in clocks)
    return f"epoch(try_strptime(cell, [{forms}]))"


def _years(*forms: str) -> list[str]:
    return [form + year for form in forms for year in ("%y", "%Y")]


# The ways to read a column. Excel gives a time of day as one on the last day of 1899.
_READINGS = {
    "year first": """CASE WHEN regexp_matches(cell, '^[0-9]{4}[-/]') AND cell NOT LIKE '1899-12-31%'
        THEN epoch(TRY_CAST(cell || repeat('-01', (len(cell) <= 7)::INT) AS TIMESTAMPTZ)) END""",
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
    "month by name": _parsed([*_years(*_BY_NAME), "%b %Y", "%B %Y"]),
}


def readings(rows: duckdb.DuckDBPyRelation, column: str, first: str) -> dict[str, Floats]:
    """Return a column in seconds, or NaN, under each reading that fits its `first` cell."""
    cells = rows.project(f"trim({column}::VARCHAR) AS cell")
    sample = cells.limit(1).select(duckdb.ConstantExpression(first.strip()).alias("cell"))
    fits = sample.project(", ".join(_READINGS.values())).fetchall()[0]
    return {
        name: np.asarray(cells.project(f"coalesce({sql}, 'nan'::DOUBLE) AS v").fetchnumpy()["v"])
        for (name, sql), value in zip(_READINGS.items(), fits, strict=True)
        if value is not None
    }


def from_numbers(numbers: Floats) -> Floats | None:
    """Return numbers in seconds if all are Unix times, or dates such as 202601 or 20260131."""
    if (low := numbers.min()) < 180_001:
        return None
    high = numbers.max()
    for per_second in 1, 1e3, 1e6, 1e9:
        if low >= 1e9 * per_second and high < 4e9 * per_second:
            return numbers / per_second
    stamps = (numbers * 100 + 1 if high < 1e6 else numbers).clip(0, 1e8)
    years, months, days = np.unravel_index(stamps.astype(int), (10_001, 100, 100))
    first = (12 * (years - 1970) + months - 1).astype("M8[M]")
    found = first.astype("M8[D]") + (days - 1)
    is_date = (abs(years - 2000) <= 200) & (months >= 1) & (months <= 12) & (numbers % 1 == 0)
    return found.astype(float) * DAY if (is_date & (found.astype("M8[M]") == first)).all() else None


def after_midnight(seconds: Floats, owners: Ints) -> int | None:
    """Return a row whose time of day is over 12 hours from the next of its episode, if any."""
    order = np.lexsort((seconds, owners))
    leaps = (np.diff(seconds[order]) > DAY / 2) & (np.diff(owners[order]) == 0)
    return int(order[leaps.argmax()]) if leaps.any() and seconds.max() < DAY else None


class Ticks(NamedTuple):
    """Each row's step from its episode's first; the usual interval; and the rows after a gap."""

    steps: Ints
    seconds: float
    gaps: Ints


def steps_of(seconds: Floats, episodes: Ints) -> Ticks:
    """Count steps from times. If they keep to a clock, a tick without a row is a missing step.

    Days that are never at a weekend are working days. Irregular times give only the order.
    """
    order = np.lexsort((seconds, episodes))
    times, within = seconds[order], np.diff(episodes[order]) == 0
    waits = np.where(within, np.diff(times), 0)
    leaps, unit = _ticks(waits)
    if abs(unit / DAY - 1) < _SLACK and leaps.max() > 1:
        days = (times // DAY).astype("M8[D]")
        if np.is_busday(days).all():
            working = np.busday_count(days[:-1], days[1:])
            leaps = np.where(leaps > 1, working, leaps)
    counted = np.append(0, np.cumsum(leaps))
    steps = np.empty(len(order), np.int64)
    steps[order] = counted - np.maximum.accumulate(np.where(np.append(False, within), 0, counted))
    return Ticks(steps, unit, order[1:][leaps > 1])


def _ticks(waits: Floats) -> tuple[Ints, float]:
    """Return how many ticks each wait is, and the tick's length; 0 if there is no regular one."""
    moved: Bools = waits > 0
    if moved.any():
        single = moved & (waits < (1 + 2 * _SLACK) * waits[moved].min())
        ticks = waits / (unit := float(waits[single].mean()))
        on_time = np.abs(ticks - np.round(ticks)) <= _SLACK * np.maximum(ticks / 3, 1)
        if 2 * single.sum() >= moved.sum() and on_time.all():
            return np.round(ticks).astype(np.int64), unit
    return moved.astype(np.int64), 0.0
