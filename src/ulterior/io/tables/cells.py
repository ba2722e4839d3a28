"""How the text of a cell becomes a label."""

import uuid
from collections.abc import Collection
from typing import Any, TypeAlias

import duckdb
import numpy as np
from numpy.typing import NDArray

from ulterior.core.database import FORMULA_GUARD
from ulterior.core.types import Bools, Ints
from ulterior.model.labels import PADDED, TRUTHS, Labels

MOST_LISTED = 500_000
_SPACES = " \t\u00a0"
_ROUNDED_ID = r"[0-9]([.,][0-9]+)?[eE]\+[1-9][0-9]"
_FAILED = "#[A-Z/0]+[!?]"
_MISSING = "(?i:na|nan|#?n/a|<na>)|NULL"
_THOUSANDS = r"-?[1-9][0-9]{0,2}[.,]000"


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

    def can_take(self, values: NDArray[Any]) -> bool:
        """Return whether an array can stand for its own codes."""
        return values.dtype.kind in "iu" and int(values.min()) > self._unread

    def has_read(self, codes: Ints) -> bool:
        """Return whether every cell was blank or a plain integer of its size."""
        return not (codes == self._unread).any()

    def doubts(self, used: Ints) -> dict[str, Bools]:
        return {}

    def labels(self, used: Ints) -> tuple[Ints, Labels]:
        n_blank = int(used[0] == self.blank)
        names = used[n_blank:].astype(np.int64)
        return np.arange(-n_blank, len(names), dtype=np.int32), Labels(len(names), names)


class Lexicon:
    """The distinct texts of one column, and the labels that they stand for.

    `texts` has them in its column `raw`. A text's code is its position there.
    """

    def __init__(self, texts: duckdb.DuckDBPyRelation) -> None:
        guard = FORMULA_GUARD.replace("'", "''")
        self._texts = texts.project(
            f"""regexp_replace(trim(nfc_normalize(raw), '{_SPACES}'), '{guard}', '\\1') AS text,
            CASE WHEN text IN {TRUTHS} THEN lower(text)
            ELSE regexp_replace(text, '{PADDED}', '\\1\\2') END AS key,
            coalesce(TRY_CAST(key AS BIGINT), 0) AS whole"""
        )
        facts = self._texts.project(
            f"""text = '', regexp_full_match(text, '{_MISSING}'), whole::VARCHAR = key, whole,
            regexp_full_match(text, '{_ROUNDED_ID}'), regexp_full_match(text, '{_FAILED}'),
            regexp_full_match(text, '{_THOUSANDS}'), whole::VARCHAR = text"""
        ).fetchnumpy()
        arrays = map(np.asarray, facts.values())
        self._blank, self._missing, self._is_whole, self._whole, *self._spellings = arrays

    def _positions(self, used: Ints) -> Ints:
        return used

    def doubts(self, used: Ints) -> dict[str, Bools]:
        """Return what may be wrong with a label, and of which of the codes `used` that is so."""
        rounded, failed, thousands, bare = (each[self._positions(used)] for each in self._spellings)
        return {
            "looks like a long id that a spreadsheet rounded. Export the column as text.": rounded,
            "is a formula that failed. Mend it, and save the file again.": failed,
            "could have decimals or a separator of thousands. Save the column with neither.": (
                thousands & bare.any()
            ),
        }

    def labels(self, used: Ints) -> tuple[Ints, Labels]:
        """Return the labels that the codes `used` stand for, and each one's index (−1: blank)."""
        used = self._positions(used)
        is_whole, blank = self._is_whole[used], self._blank[used]
        # Among numbers NA is a blank, as R writes it. Among words it may be North America.
        if is_whole.any() and (is_whole | blank | self._missing[used]).all():
            blank = ~is_whole
        filled = used[~blank]
        index: Ints
        if self._is_whole[filled].all():
            names, index = np.unique(self._whole[filled], return_inverse=True)
        else:
            names, index = self._written_labels(filled)
        recoded = np.full(len(used), -1, np.int32)
        recoded[~blank] = index
        return recoded, Labels(len(names), names)

    def _written_labels(self, filled: Ints) -> tuple[NDArray[Any], Ints]:
        """Return labels that are not all integers: as floats if that loses nothing, else text."""
        fetched = self._texts.project(
            "text, key, coalesce(TRY_CAST(key AS DOUBLE), 'nan'::DOUBLE) AS value, "
            f"isfinite(value) AND key = regexp_replace(value::VARCHAR, '{PADDED}', '\\1')"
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


class Surveyed(Lexicon):
    """A lexicon by which DuckDB codes cells: by position; or by hash, as a long ENUM is slow."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, survey: str, at: int) -> None:
        cell = f"coalesce(c{at}::VARCHAR, '')"
        texts = f"SELECT unnest(texts{at}) AS raw FROM {survey}"
        hashes = connection.sql(texts).project("hash(raw)").fetchnumpy().popitem()[1]
        self._order = np.argsort(hashes)
        self._codes = np.asarray(hashes)[self._order]
        self.code_sql = f"hash({cell})"
        if len(hashes) <= MOST_LISTED or not np.diff(self._codes).all():
            connection.execute(f"CREATE TEMP TYPE {survey}_{at} AS ENUM ({texts})")
            self._order = self._codes = np.arange(len(hashes))
            self.code_sql = f"enum_code({cell}::{survey}_{at})"
        super().__init__(connection.sql(texts))

    def _positions(self, used: Ints) -> Ints:
        return self._order[np.searchsorted(self._codes, used)]


Coder: TypeAlias = Lexicon | WholeNumbers


def survey(
    connection: duckdb.DuckDBPyConnection, rows: duckdb.DuckDBPyRelation, positions: Collection[int]
) -> dict[int, Surveyed]:
    """Scan the rows once, to gather the texts of each column of labels."""
    if not positions:
        return {}
    lists = [
        f"coalesce(list(DISTINCT coalesce(c{at}::VARCHAR, '')), ['']) AS texts{at}"
        for at in positions
    ]
    name = f"survey_{uuid.uuid4().hex}"
    rows.query("cells", f"CREATE TEMP TABLE {name} AS SELECT {', '.join(lists)} FROM cells")
    return {position: Surveyed(connection, name, position) for position in positions}
