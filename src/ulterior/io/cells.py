"""How the text of a cell becomes a label or a number."""

import sys
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from ulterior.core.database import FORMULA_GUARD
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Ints
from ulterior.model.labels import ZERO_DECIMALS, Labels

NOT_A_NUMBER = -sys.float_info.max
"""What `number_sql` gives for text that is no number. A blank gives NaN."""

MOST_LISTED = 500_000
_SPACES = " \t\u00a0"
_ROUNDED_ID = r"[0-9]([.,][0-9]+)?[eE]\+[1-9][0-9]"
_GROUPED = r"[-+]?[1-9][0-9]{0,2}%s[0-9]{3}"  # 1,234 and 1.234 may each be about 1 or about 1000.
_DECIMAL = r"[-+]?[0-9]*%s[0-9]+([eE][-+]?[0-9]+)?"


def number_sql(column: str, is_text: bool) -> str:
    """Return SQL for a column's cells as floats."""
    quick = f"TRY_CAST({column} AS DOUBLE)"
    text = f"lower(trim({column}{'' if is_text else '::VARCHAR'}, '{_SPACES}'))"
    return f"""coalesce({quick}, TRY_CAST(translate({text}, ',−', '.-') AS DOUBLE), CASE
        WHEN {column} IS NULL OR {text} IN ('', 'na', 'n/a', '#n/a', 'null') THEN 'nan'::DOUBLE
        WHEN {text} = 'true' THEN 1 WHEN {text} = 'false' THEN 0 ELSE {NOT_A_NUMBER!r} END)"""


class WholeNumbers:
    """Reads a column of plain integers as they are, which spares listing millions of ids.

    It has the methods of a `Lexicon`, with each number for its own code.
    """

    def __init__(self, position: int, bits: int = 64) -> None:
        # The lowest numbers stand for a blank, and for a cell that this cannot read.
        self.blank, self._unread = 1 - 2 ** (bits - 1), 2 - 2 ** (bits - 1)
        cell, whole = f"c{position}", f"TRY_CAST(c{position} AS INT{bits // 8})"
        self.code_sql = f"""CASE WHEN {cell} IS NULL THEN {self.blank}
            WHEN {whole}::VARCHAR = {cell}::VARCHAR AND {whole} > {self._unread} THEN {whole}
            ELSE {self._unread} END::INT{bits // 8}"""

    def has_read(self, codes: Ints) -> bool:
        """Return whether every cell was blank or a plain integer of its size."""
        return not (codes == self._unread).any()

    def rounded(self, used: Ints) -> Bools:
        return np.zeros(len(used), np.bool_)

    def labels(self, used: Ints) -> tuple[Ints, Labels]:
        n_blank = int(used[0] == self.blank)
        names = used[n_blank:].astype(np.int64)
        return np.arange(-n_blank, len(names), dtype=np.int32), Labels(len(names), names)


class Lexicon:
    """The distinct texts of one column, each with a code, and the labels that they stand for."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, survey: str, position: int) -> None:
        self._choose_codes(connection, survey, position)
        guard = FORMULA_GUARD.replace("'", "''")
        self._texts = connection.sql(
            f"""SELECT regexp_replace(trim(raw, '{_SPACES}'), '{guard}', '\\1') AS text,
                       regexp_replace(text, '{ZERO_DECIMALS}', '\\1') AS key,
                       coalesce(TRY_CAST(key AS BIGINT), 0) AS whole
                FROM (SELECT unnest(texts{position}) AS raw FROM {survey})"""
        )
        facts = self._texts.project(
            f"text = '', whole::VARCHAR = key, whole, regexp_full_match(text, '{_ROUNDED_ID}')"
        ).fetchnumpy()
        self._blank, self._is_whole, self._whole, self._rounded = map(np.asarray, facts.values())

    def _choose_codes(self, connection: duckdb.DuckDBPyConnection, survey: str, at: int) -> None:
        """A text's code is its position in the list; or its hash, since a long ENUM is slow."""
        cell, texts = f"coalesce(c{at}::VARCHAR, '')", f"SELECT unnest(texts{at}) FROM {survey}"
        hashes = connection.sql(texts).project("hash(#1)").fetchnumpy().popitem()[1]
        self._order = np.argsort(hashes)
        self._codes = np.asarray(hashes)[self._order]
        self.code_sql = f"hash({cell})"
        if len(hashes) <= MOST_LISTED or not np.diff(self._codes).all():
            connection.execute(f"CREATE TYPE {survey}_{at} AS ENUM ({texts})")
            self._order = self._codes = np.arange(len(hashes))
            self.code_sql = f"enum_code({cell}::{survey}_{at})"

    def _positions(self, used: Ints) -> Ints:
        return self._order[np.searchsorted(self._codes, used)]

    def rounded(self, used: Ints) -> Bools:
        """Return which of the codes `used` look like long ids that a spreadsheet has rounded."""
        return np.asarray(self._rounded[self._positions(used)])

    def labels(self, used: Ints) -> tuple[Ints, Labels]:
        """Return the labels that the codes `used` stand for, and each one's index (−1: blank)."""
        used = self._positions(used)
        filled = used[~self._blank[used]]
        index: Ints
        if self._is_whole[filled].all():
            names, index = np.unique(self._whole[filled], return_inverse=True)
        else:
            names, index = self._written_labels(filled)
        recoded = np.full(len(used), -1, np.int32)
        recoded[~self._blank[used]] = index
        return recoded, Labels(len(names), names)

    def _written_labels(self, filled: Ints) -> tuple[NDArray[Any], Ints]:
        """Return labels that are not all integers: as floats if that loses nothing, else text."""
        fetched = self._texts.project(
            "text, key, coalesce(TRY_CAST(key AS DOUBLE), 'nan'::DOUBLE) AS value, "
            f"isfinite(value) AND key = regexp_replace(value::VARCHAR, '{ZERO_DECIMALS}', '\\1')"
        ).fetchnumpy()
        text, key, value, exact = (np.asarray(array)[filled] for array in fetched.values())
        if exact.all():
            return np.unique(value, return_inverse=True)
        text, key = text.astype(str), key.astype(str)
        # Numbers sort by value, and the shortest spelling of a label is the one that is shown.
        order = np.lexsort((np.strings.str_len(text), key, value))
        is_first = np.append(True, key[order][1:] != key[order][:-1])
        index = np.empty(len(order), np.int64)
        index[order] = np.cumsum(is_first) - 1
        return text[order][is_first], index


def survey(
    connection: duckdb.DuckDBPyConnection,
    rows: duckdb.DuckDBPyRelation,
    label_positions: Collection[int],
    number_columns: Mapping[str, str],
    table_name: str,
) -> dict[int, Lexicon]:
    """Scan the rows once: gather each label column's texts, and check the decimal marks."""
    if not (label_positions or number_columns):
        return {}
    commas = [f"contains({column}, ',')" for column in number_columns]
    found = [f"coalesce(bool_or({' OR '.join(commas) or 'false'}), false) AS commas"]
    found += [
        f"coalesce(list(DISTINCT coalesce(c{at}::VARCHAR, '')), ['']) AS texts{at}"
        for at in label_positions
    ]
    name = f"survey_{uuid.uuid4().hex}"
    rows.aggregate(", ".join(found)).create(name)
    if connection.table(name).project("commas").fetchall()[0][0]:
        _check_decimal_marks(rows, number_columns, table_name)
    return {position: Lexicon(connection, name, position) for position in label_positions}


def _check_decimal_marks(
    rows: duckdb.DuckDBPyRelation, columns: Mapping[str, str], table_name: str
) -> None:
    """Raise if a number such as 1,234 can be read two ways, and the table does not settle it."""
    every_cell = rows.project(f"trim(unnest([{', '.join(columns)}])) AS cell")
    examples = []
    for mark in (",", r"\."):
        grouped = f"regexp_full_match(cell, '{_GROUPED % mark}')"
        decimal = f"regexp_full_match(cell, '{_DECIMAL % mark}') AND NOT {grouped}"
        examples += [f"min(cell) FILTER ({grouped})", f"min(cell) FILTER ({decimal})"]
    unsure_comma, sure_comma, unsure_point, sure_point = every_cell.aggregate(
        ", ".join(examples)
    ).fetchall()[0]
    if unsure_comma and sure_comma and not sure_point:
        unsure_comma = None
    if unsure := unsure_comma or (sure_comma and unsure_point):
        raise InputError(
            f"{table_name}: in {unsure!r}, the mark could be a decimal mark or could separate "
            "thousands. Save the numbers with decimal points and no thousands separator."
        )
