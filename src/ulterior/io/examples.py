"""Decisions to clone, from a table or a Minari data set."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.checks import as_list
from ulterior.core.errors import InputError, UlteriorError
from ulterior.core.text import listing, name_key
from ulterior.imitate.cloning.examples import Examples
from ulterior.imitate.sampled.trajectories import from_minari
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.labels import BLANK
from ulterior.model.policies.distributions import distribution_for_data, distribution_for_space
from ulterior.model.policies.encoding import Encoder, ObservationPart, as_batch


def read_examples(
    source: TableSource,
    observations: Sequence[str] = ("state",),
    actions: Sequence[str] = ("action",),
    *,
    categorical: Collection[str] = (),
    continuous: bool | None = None,
    columns: Mapping[str, str] | None = None,
) -> Examples:
    """Read a table with a row for each decision, and optionally the column `episode`.

    Args:
        source: A CSV or Parquet file, or a data frame.
        observations: The columns that were known before the decision; "x*" stands for all that
            begin so. No other is used, since it might give the action away. A column of text holds
            labels, and so does `state`.
        actions: The column, or the columns, of the action.
        categorical: Observation columns whose numbers are codes for categories.
        continuous: Whether actions are quantities. By default, they are if any has a fraction.
        columns: Your own names for `state`, `action` and `episode`.
    """
    seen, taken = as_list(observations), as_list(actions)
    plain = [name for name in (*seen, *taken) if "*" not in name and name != "state"]
    table = Table(source, "decisions", plain, columns)
    if seen == ["state"] and not table.has("state"):
        raise InputError(
            f"{table.name} has no column 'state'. Name those that describe each situation, with "
            f"--observations (observations= in Python), among {listing(table.headers, 12)}."
        )
    taken, coded = expanded(table, taken), expanded(table, as_list(categorical))
    seen = expanded(table, seen, but=taken)
    if leaked := [name for name in seen if name in taken]:
        raise InputError(f"{leaked[0]!r} is the action, so it cannot be an observation as well.")
    if unused := [name for name in coded if name not in seen]:
        raise InputError(f"{unused[0]!r} is categorical, but is not one of the observations.")
    coded += [table.header("state")] if table.has("state") else []
    labels = [name for name in seen if name in coded or table.is_text(name)]
    if len(taken) == 1 and not continuous and table.is_text(taken[0], units=False):
        labels += taken
    numbers = [name for name in (*seen, *taken) if name not in labels]
    table.require_if_plain("episode", *seen, *taken)
    if table.has("episode"):
        read = _without_arrivals(table.read([*labels, "episode"], numbers, blank_ok=taken), taken)
    else:
        read = table.read(labels, numbers)
    chosen = _actions(read, taken, continuous)
    known = {name: column.labels for name, column in read.labels.items()}
    parts = (ObservationPart((i,), labels=known.get(n), complete=False) for i, n in enumerate(seen))
    return Examples(
        as_batch({name: _values(read, name) for name in seen}),
        chosen,
        read.labels["episode"].codes if table.has("episode") else None,
        Encoder(tuple(parts), tuple(seen)),
        distribution_for_data(chosen, continuous),
    )


def _without_arrivals(read: Records, taken: Sequence[str]) -> Records:
    """An episode's last row may have no action: it shows where the episode ended up."""
    blanks = np.array(
        [
            read.labels[n].codes == BLANK if n in read.labels else np.isnan(read.numbers[n])
            for n in taken
        ]
    )
    rows = np.flatnonzero(blanks.any(axis=0))
    if not len(rows):
        return read
    episodes, is_last = read.labels["episode"].codes, np.zeros(read.n_rows, np.bool_)
    is_last[read.n_rows - 1 - np.unique(episodes[::-1], return_index=True)[1]] = True
    wrong = ~(is_last & blanks.all(axis=0))[rows] | (len(rows) == read.n_rows)
    if wrong.any():
        raise read.fault(rows[wrong.argmax()], "the action is blank, and the episode goes on.")
    return read.select(np.flatnonzero(~blanks.any(axis=0)))


def expanded(table: Table, patterns: Sequence[str], but: Sequence[str] = ()) -> list[str]:
    """Return the headers that these names or patterns stand for, once each."""
    found: list[str] = []
    for pattern in patterns:
        if "*" not in pattern:
            found.append(table.header(pattern))
            continue
        others = table.others("episode", *but)
        matches = [name for name in others if fnmatch.fnmatch(name_key(name), name_key(pattern))]
        if not matches:
            raise InputError(f"{table.name} has no column like {pattern!r}: {listing(others, 12)}.")
        found += matches
    return list(dict.fromkeys(found))


def _values(read: Records, name: str) -> NDArray[Any]:
    if name in read.numbers:
        return read.numbers[name]
    codes, labels = read.labels[name]
    return labels.values[codes]


def _actions(read: Records, names: Sequence[str], continuous: bool | None) -> NDArray[Any]:
    """Return labels for one discrete column, and otherwise rows, as an environment takes them."""
    if names[0] in read.labels:
        return _values(read, names[0])
    rows = np.column_stack([read.numbers[name] for name in names])
    whole = not (rows % 1).any()
    if continuous or (continuous is None and not whole):
        return rows
    if whole:
        rows = np.column_stack([read.whole_numbers(name) for name in names])
    return rows[:, 0] if len(names) == 1 else rows


def read_minari(dataset: Any) -> Examples:
    """Read a Minari data set: one that is open, its folder, or the id of one on this machine."""
    if isinstance(dataset, str | Path):
        dataset = open_minari(dataset)
    distribution = distribution_for_space(dataset.action_space)
    encoder = Encoder.for_space(dataset.observation_space)
    return replace(Examples.of(from_minari(dataset)), encoder=encoder, distribution=distribution)


def is_minari(path: Path) -> bool:
    """Return whether this is a Minari data set's folder, or no file and like the id of one."""
    if path.is_dir():
        return any((folder / "metadata.json").exists() for folder in (path, path / "data"))
    # Every Minari id ends in a version, such as -v0.
    return not path.exists() and path.name.rpartition("-v")[2].isdecimal()


def open_minari(name: str | Path) -> Any:
    """Return the Minari data set in a folder, or with an id. Nothing is downloaded."""
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path
    except ImportError as error:
        raise UlteriorError('To read Minari data sets: pip install "ulterior[minari]"') from error

    folder = Path(name) if Path(name).is_dir() else Path(get_dataset_path(str(name)))
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not folder.is_dir():
        raise InputError(f"{name} is neither a file nor a Minari data set on this machine.")
    try:
        # Without stated spaces, Minari would run the code that the data set names to find them.
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= set(metadata):
            raise ValueError("it does not state its spaces")
        return minari.MinariDataset(folder)
    except (AssertionError, ImportError, KeyError, OSError, ValueError) as error:
        raise InputError(f"Cannot read the Minari data set {name}: {error}") from error
