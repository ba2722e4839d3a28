"""Tells a table's rows of data from blank rows, repeated headers and totals."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from ulterior.core.types import Floats, Ints

_TOTAL = r"(?i) *((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt) *:? *"
_ROUNDING = 0.005


class Shape(IntEnum):
    """What a row is. A `TOTAL` only begins with that word, which may yet be a label."""

    BLANK = 0
    DATA = 1
    TOTAL = 2
    TOO_LONG = 3


def shape_sql(headers: Sequence[str], is_text: Sequence[bool], written: str) -> str:
    """Return SQL for each row's `Shape`. `written` is SQL for the list of the header's cells."""
    n_named = max(at for at, header in enumerate(headers) if header) + 1
    named = [at for at in range(n_named) if headers[at]]
    # Comparisons are quick, and settle nearly every cell before a pattern is tried.
    filled = [
        f"CASE WHEN c{at} >= '!' THEN true ELSE trim(c{at}, ' \t') <> '' END"
        if text
        else f"c{at} IS NOT NULL"
        for at, text in enumerate(is_text)
    ]
    again = " AND ".join(f"c{at} = {written}[{at + 1}]" if is_text[at] else "false" for at in named)
    cases = [f"WHEN {test} THEN {Shape.TOO_LONG:d}" for test in filled[n_named:]]
    cases += [f"WHEN {again} THEN {Shape.BLANK:d}"] * (len(named) > 1)
    for at in [*named, *(at for at in range(n_named) if not headers[at])]:
        shape = f"{Shape.DATA:d}"
        if is_text[at]:
            is_other = f"c{at} BETWEEN '!' AND 'G' OR c{at} BETWEEN 'U' AND 'g'"
            shape = f"""CASE WHEN {is_other} THEN {shape}
                WHEN regexp_full_match(c{at}, '{_TOTAL}') THEN {Shape.TOTAL:d} ELSE {shape} END"""
        cases.append(f"WHEN {filled[at]} THEN {shape}")
    return f"(CASE {' '.join(cases)} ELSE {Shape.BLANK:d} END)::TINYINT"


def judge_totals(
    rows: Ints, data: Ints, cells: Sequence[Any], numbers: Callable[[list[int]], Floats]
) -> bool | None:
    """Return whether the `rows` that begin with "Total" are totals of `data`; None if in doubt.

    Args:
        cells: The text of the first of `rows`, or None for a blank.
        numbers: Gives the columns at some positions as numbers, with NaN for any other cell.
    """
    word, *filled = [at for at, cell in enumerate(cells) if cell and cell.strip()]
    if not len(data):
        return False
    labels, *amounts = numbers([word, *filled] if len(rows) == 1 else [word])
    among_numbers = not np.isnan(labels[data]).any()
    if len(rows) > 1:
        return None if among_numbers else False
    stated = np.array([column[rows[0]] for column in amounts])
    sums = np.array([np.nansum(column[data]) for column in amounts])
    agree = np.abs(stated - sums) <= _ROUNDING * np.abs(sums)
    adds_up, is_last = len(data) > 1 and (agree & (sums != 0)).any(), rows[0] > data[-1]
    if is_last and (among_numbers or not filled or (adds_up and agree.all())):
        return True
    return None if among_numbers or (adds_up and (is_last or agree.all())) else False
