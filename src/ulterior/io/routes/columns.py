"""What the readers of route tables share: other tools' names for columns, and attributes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.tables.columns import family_of, shared_columns
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.labels import Labels, label_key
from ulterior.routes.network import Attribute, Network

GEOMETRY = "geometry", "wkt", "geom"
_IN_DEGREES = [(x, y) for x in ("lon", "longitude", "lng", "long") for y in ("lat", "latitude")]
_PLAIN = [("x", "y"), ("x_coord", "y_coord"), ("easting", "northing")]
AXES = _IN_DEGREES + _PLAIN
_SIGNED = re.compile(
    r"(?i)(grade|gradient|slope|incline|climb|rise|bearing)(_(pct|percent|deg|m|ft))?"
)


def first_of(table: Table, names: Sequence[str]) -> str | None:
    """Return, of several names for one column, that which the user mapped, or else the first."""
    return max(filter(table.has, names), key=table.is_mapped, default=None)


def table_of_travellers(
    source: TableSource,
    role: str,
    columns: Mapping[str, str] | None,
    names: Sequence[str],
    required: Sequence[str] = (),
) -> Table:
    """Return trips or a demand, whose `columns` may also map these `names`: {"income": "HHINC"}."""
    keys = {*map(name_key, names)}
    own = {name: of for name, of in (columns or {}).items() if name_key(str(name)) in keys}
    with shared_columns(columns) if own else nullcontext():
        if own:  # A role of its own has no list of ours to check them against.
            Table(source, f"{role}'s travellers", [*own], own)
        return Table(source, role, required, columns)


def beyond_ours(columns: Mapping[str, str] | None) -> list[str]:
    """Return the names in a mapping that must be a traveller's, as no route table has such."""
    ours = {*map(name_key, " ".join(family_of("demand").values()).split())}
    entries = [(str(name), str(header)) for name, header in (columns or {}).items() if header]
    return [entry[0] for entry in entries if ours.isdisjoint(map(name_key, entry))]


def axes_of(table: Table) -> tuple[list[str], bool]:
    """Return a table's two coordinates, or none, and whether their names say they are degrees."""
    pairs = [list(pair) for pair in AXES if all(map(table.has, pair))]
    axes = max(pairs, key=lambda pair: sum(map(table.is_mapped, pair)), default=[])
    return axes, tuple(axes) in _IN_DEGREES


def points_of(read: Records, axes: list[str]) -> Floats:
    if signed := [axis for axis in axes if read.cell(0, axis).rstrip().endswith((" S", " W"))]:
        header = read.table.header(signed[0])
        raise read.fault(0, f"{header} needs a minus sign in place of S or W.")
    return np.column_stack([read.numbers[axis] for axis in axes])


def read_attributes(
    table: Table, names: Sequence[str], is_text: Mapping[str, bool] | None = None
) -> tuple[dict[str, Attribute], dict[str, str]]:
    """Return columns as numbers or as text, and the fault of each that is neither.

    `is_text` says which a column is to be, where that is known beforehand.
    """
    is_text = is_text or {}
    if not names:
        return {}, {}
    try:
        texts = [n for n in names if (is_text[n] if n in is_text else table.is_text(n))]
        numbers = [name for name in names if name not in texts]
        read = table.read(texts, numbers, blank_ok=names, infinite_ok=names, may_go_unused=True)
    except InputError as error:
        if len(names) == 1:
            return {}, {names[0]: str(error)}
        alone = [read_attributes(table, [name], is_text) for name in names]
        found = {name: values for read, _ in alone for name, values in read.items()}
        return found, {name: why for _, faults in alone for name, why in faults.items()}
    return {n: texts_of(read, n) if n in texts else read.numbers[n] for n in names}, {}


def attributes_beside(table: Table, *keys: str) -> tuple[dict[str, Attribute], dict[str, str]]:
    """Return `read_attributes` for every column but `keys` and any geometry."""
    return read_attributes(table, table.others(*keys, *GEOMETRY))


def texts_of(read: Records, name: str) -> Attribute:
    """Return a column of labels as text, with "" for a blank."""
    codes, labels = read.labels[name]
    return np.append(labels.values.astype(str), "")[codes]


def read_column(table: Table, name: str) -> Records:
    """Return one column, in which blanks are allowed: as labels if it is text, else as numbers."""
    if table.is_text(name):
        return table.read([name], blank_ok=[name])
    return table.read(numbers=[name], blank_ok=[name])


def as_flags(read: Records, blank: float = 0, *, signed: bool = False) -> Ints:
    """Return a `read_column` of 1 and 0, or true and false; or also of −1, if `signed`."""
    (name,) = *read.labels, *read.numbers
    flags = read.flags(name, blank)
    if (wrong := ~np.isin(flags, [1, 0, -1 * signed])).any():
        row, choices = wrong.argmax(), "1, 0 or -1" if signed else "1 or 0"
        text = repr(str(texts_of(read, name)[row]) if read.labels else read.cell(row, name))
        raise read.fault(
            row,
            f"{read.table.header(name)} is {'blank' if np.isnan(flags[row]) else text}. Give "
            f"{choices}; or if it means something else, --column {name}= leaves it out.",
        )
    return flags.astype(np.int64)


def united(read: Records, first: str, second: str) -> tuple[Labels, Ints]:
    """Return the labels that are in either column, and the two columns as indices into those."""
    (left, left_labels), (right, right_labels) = read.labels[first], read.labels[second]
    both = np.concatenate([left_labels.values, right_labels.values])
    names, index = np.unique(both, return_inverse=True)
    if names.dtype.kind == "U" and len(alone := np.flatnonzero(np.bincount(index) == 1)):
        same = np.arange(len(names))  # One column's 2 may be the other's 2.0.
        keys = [label_key(name) for name in names[alone].tolist()]
        _, first_at, key_of = np.unique(keys, return_index=True, return_inverse=True)
        same[alone] = alone[first_at][key_of]
        kept, index = np.unique(same[index], return_inverse=True)
        names = names[kept]
    return Labels(len(names), names), np.array([index[left], index[len(left_labels) + right]])


def links_in(read: Records, name: str, network: Network) -> tuple[Ints, Bools]:
    """Return a column of links as indices, and whether each may be meant in either direction."""
    codes, labels = read.labels[name]
    found, is_open = network.find("link", labels.values)
    if found.min() < 0:
        row = np.argmax(found[codes] < 0)
        label = labels[codes[row]]
        hint = network.links.suggest(label)
        raise read.fault(row, f"{read.table.header(name)} {label!r} is not in the links.{hint}")
    return found[codes], is_open[codes]


def set_aside_signed(attributes: dict[str, Attribute], names: list[str]) -> dict[str, str]:
    """Remove those of `names` that are likely to differ on the way back, and return why."""
    signed = [n for n in names if n in attributes and _SIGNED.fullmatch(n)]
    signed = [name for name in signed if attributes[name].dtype.kind != "U"]
    for name in signed:
        del attributes[name]
    return {
        name: f"{name} has one value for both directions of a link, and may not be the same on "
        f"the way back. Give each direction its own link, or columns {name}_ab and {name}_ba."
        for name in signed
    }
