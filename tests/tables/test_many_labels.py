"""Columns with many different ids take quicker ways, which must give the same labels."""

import numpy as np
import pytest

from ulterior import InputError
from ulterior.io.tables import cells
from ulterior.io.tables.table import Table

N_ROWS = 12_000


def _read(tmp_path, ids, **options):
    lines = ["A title", "id;x", *(f"{label};1" for label in ids)]
    (path := tmp_path / "ids.csv").write_text("\n".join(lines))
    codes, labels = Table(path, "ids", ["id"]).read(["id"], **options).labels["id"]
    return [labels[code] if code >= 0 else None for code in codes], labels


@pytest.mark.parametrize("first", [0, -500, 2**63 - N_ROWS, -(2**63)])
def test_integer_ids_keep_every_digit(tmp_path, first):
    ids = [first + at for at in np.random.default_rng(0).permutation(N_ROWS).tolist()]
    read, labels = _read(tmp_path, ids)
    assert read == ids
    assert list(labels) == sorted(ids)


@pytest.mark.parametrize(
    ("late", "means", "n_new"),
    [("007", "007", 1), ("7.0", 7, 0), (" 7", 7, 0), ("7.5", 7.5, 1), ("x", "x", 1), ("", None, 0)],
)
def test_a_late_cell_that_is_no_plain_integer_is_read_as_written(tmp_path, late, means, n_new):
    read, labels = _read(tmp_path, [*range(N_ROWS), late], blank_ok=["id"])
    assert read[-1] == means
    assert len(labels) == N_ROWS + n_new
    assert list(map(float, read[:-1])) == list(range(N_ROWS))


@pytest.mark.parametrize("late", [2**31, 1 - 2**31, 2**62])
def test_a_late_id_that_needs_more_bits_is_kept(tmp_path, late):
    assert _read(tmp_path, ids := [*range(N_ROWS), late])[0] == ids


def test_a_late_id_that_was_rounded_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"row 12003.*spreadsheet rounded"):
        _read(tmp_path, [*range(N_ROWS), "1.2E+18"])


def test_more_texts_than_are_listed_come_back_as_written(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MOST_LISTED", 100)
    ids = [f"trip {at:x}" for at in np.random.default_rng(0).integers(2000, size=1000)]
    read, labels = _read(tmp_path, [*ids, f" {ids[0]} ", ""], blank_ok=["id"])
    assert read == [*ids, ids[0], None]
    assert len(labels) == len(set(ids)) > 100
