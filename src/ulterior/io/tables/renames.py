"""Checks the user's own names for columns: `columns={ours: theirs}`, or --column ours=theirs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, suggestion

# The columns that each table may have, in families of tables that are read with one mapping.
COLUMNS = (
    {
        "steps": "state action episode step next_state",
        "transitions": "state action next_state probability reward",
        "features": "state action",
        "start": "state probability",
        "unavailable": "state action",
    },
    {
        "links": "link_id from_node to_node from_node_id to_node_id directed direction dir oneway "
        "dir_flag geometry geometry_id to_centroid",
        "turns": "from_link to_link ib_link_id ob_link_id node_id",
        "nodes": "node_id lon lat longitude latitude x y x_coord y_coord geometry zone_id "
        "is_centroid node_type",
        "trips": "trip_id step link_id node_id links nodes path",
        "demand": "origin destination origin_link destination_link origin_node destination_node "
        "origin_zone destination_zone demand",
        "destinations": "destination destination_link destination_node destination_zone prior",
        "changes": "link_id from_link to_link",
    },
    {"log": "arm reward propensity"},
    {"problem": "arm mean reward best_arm"},
    {"decisions": "state action episode"},
)

# In `shared_columns`: each entry that no table has matched yet, with the tables that lacked it.
_unmatched: ContextVar[dict[str, list[str]] | None] = ContextVar("unmatched", default=None)


@contextmanager
def shared_columns(columns: Mapping[str, str] | None) -> Iterator[None]:
    """Let the tables that are read in this block share one mapping of columns.

    A reader refuses an entry whose header its table lacks. Here an entry applies wherever a table
    has its header, and is refused at the end only if none had. The outermost block decides.
    """
    if _unmatched.get() is not None:
        yield
        return
    entries = {name_key(str(ours)): (ours, theirs) for ours, theirs in (columns or {}).items()}
    unmatched: dict[str, list[str]] = {key: [] for key in entries}
    token = _unmatched.set(unmatched)
    try:
        yield
    finally:
        _unmatched.reset(token)
    for key, faults in unmatched.items():
        ours, theirs = entries[key]
        unused = f"None of these tables uses a column {ours!r}; remove {ours}={theirs or ''}."
        raise InputError(" ".join(faults) or unused)


def family_of(role: str) -> dict[str, str]:
    """Return the entry of `COLUMNS` that holds this kind of table."""
    return next((each for each in COLUMNS if role in each), {})


def columns_in(role: str) -> list[str]:
    """Return our names for the columns that this kind of table may have."""
    return family_of(role).get(role, "").split()


def check_keys(columns: Mapping[str, str], role: str) -> None:
    """Raise unless every key names a column of this kind of table, or of one read with it."""
    family = family_of(role)
    known = list(dict.fromkeys(" ".join([family.get(role, ""), *family.values()]).split()))
    keys, unmatched = set(map(name_key, known)), _unmatched.get()
    for ours, theirs in columns.items():
        if not family or name_key(ours) in keys:
            continue
        if unmatched is None or name_key(ours) in unmatched:
            swapped = f" Our name comes first: {theirs}={ours}." * (name_key(theirs) in keys)
            raise InputError(
                f"There is no column {ours!r} to rename; ours are {listing(known, 12)}."
                f"{swapped or suggestion(ours, known)}"
            )


def check_headers(
    columns: Mapping[str, str], role: str, table: str, headers: Sequence[str]
) -> None:
    """Raise if the table lacks a header that is named for one of its columns, or note that."""
    own = columns_in(role) or list(columns)
    unmatched, present = _unmatched.get(), {"", *map(name_key, headers)}
    for ours, theirs in columns.items():
        if (key := name_key(ours)) not in map(name_key, own):
            continue
        fault = f"{table} has no column {theirs!r} to use as {ours}.{suggestion(theirs, headers)}"
        if name_key(theirs) in present:
            (unmatched or {}).pop(key, None)
        elif unmatched is None:
            raise InputError(f"{fault} Its columns are {listing(map(repr, headers), 12)}.")
        elif key in unmatched:
            unmatched[key].append(fault)
