"""Finds the columns of a table by our names, or by the names that the user gives for them."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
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
        "final values": "state value",
    },
    {
        "links": "link_id from_node to_node from_node_id to_node_id directed direction dir oneway "
        "dir_flag geometry geometry_id to_centroid",
        "turns": "from_link to_link ib_link_id ob_link_id node_id",
        "nodes": "node_id lon lat longitude latitude x y x_coord y_coord geometry zone_id "
        "is_centroid node_type",
        "trips": "trip_id step link_id node_id links nodes path",
        "traces": "trip_id time date lon lat longitude latitude x y geometry step",
        "demand": "origin destination origin_link destination_link origin_node destination_node "
        "origin_zone destination_zone demand",
        "destinations": "destination destination_link destination_node destination_zone prior",
        "links by destination": "link_id destination destination_link destination_node "
        "destination_zone",
        "changes": "link_id from_link to_link",
    },
    {"panel": "action episode step state chosen"},
    {"log": "arm reward propensity"},
    {"problem": "arm mean reward best_arm"},
    {"decisions": "state action episode"},
    {"trajectories": "episode step action reward terminated truncated"},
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
        is_optional = (key := name_key(ours)) == "step" and role in ("transitions", "features")
        if key not in map(name_key, own) and not (is_optional and name_key(theirs) in present):
            continue
        if name_key(theirs) in present:
            (unmatched or {}).pop(key, None)
            continue
        fault = f"{table} has no column {theirs!r} to use as {ours}.{suggestion(theirs, headers)}"
        if unmatched is None:
            raise InputError(f"{fault} Its columns are {listing(map(repr, headers), 12)}.")
        if key in unmatched:
            unmatched[key].append(fault)


# Headers that plainly stand for one of our optional columns, in the form of `name_key`.
_NUMBERED = "s?(id|no|nr|num|number|idx|index)?"
_PLAINLY = {
    "episode": f"(episode|ep|trajectory|traj|rollout|session|run|trial|trip){_NUMBERED}|sequenceid",
    "step": f"(step|timestep|time|period|seq|tick|frame){_NUMBERED}|t|sequence|order|timestamp"
    "|date|datetime",
    "next_state": "(next|to|new|end)(state|s)(id)?|(state|s)(next|to|prime|')|next",
}
_WHO = "(user|person|subject|participant|individual|agent|customer|unit|panel)(id)?|id|pid"
_MISTYPED = 0.84
FIRST_COLUMN = "<first>"  # Finds it even without a header, as in the corner of a matrix.


class Header:
    """The names of a table's columns, under the user's own mapping of them.

    Attributes:
        name: The table's name in messages.
        headers: The column names as they were written.
    """

    def __init__(self, name: str, written: Sequence[str], columns: Mapping[str, str]) -> None:
        self.name, self._written = name, list(written)
        self.headers = [header for header in written if header]
        self._renames = {name_key(ours): theirs for ours, theirs in columns.items()}
        self._positions: dict[str, list[int]] = {FIRST_COLUMN: [0]}
        for position, header in enumerate(written):
            self._positions.setdefault(name_key(header), []).append(position)

    def _matches(self, name: str) -> list[int]:
        if not (theirs := self._renames.get(name_key(name), name)):
            return []
        matches = self._positions.get(name_key(theirs)) or self._positions.get(name_key(name))
        exact = [position for position in matches or [] if self._written[position] == theirs]
        return exact or matches or []

    def _position(self, name: str) -> int:
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns called {name!r}; rename one.")
        if not matches:
            theirs = self._renames.get(name_key(name)) or name
            raise InputError(
                f"{self.name} has no column {theirs!r}; its columns are "
                f"{listing(map(repr, self.headers), 12)}.{suggestion(theirs, self.headers)} "
                f"To use another in its place: --column {name}=YOURS (columns= in Python)."
            )
        return matches[0]

    def has(self, name: str) -> bool:
        """Return whether there is such a column."""
        return bool(self._matches(name))

    def is_mapped(self, name: str) -> bool:
        """Return whether the user has named one of this table's headers as that column."""
        theirs = self._renames.get(name_key(name), "")
        return bool(theirs) and name_key(theirs) in self._positions

    def is_denied(self, name: str) -> bool:
        """Return whether the user has said that there is no such column."""
        return self._renames.get(name_key(name)) == ""

    def header(self, name: str) -> str:
        """Return a column's header as it was written."""
        return self._written[self._position(name)]

    def _other_positions(self, names: Collection[str]) -> list[int]:
        """A column whose name the user has given to another is no longer one of the table's."""
        taken = {position for name in names for position in self._matches(name)}
        named = [at for at, text in enumerate(self._written) if text and at not in taken]
        return [at for at in named if at in self._matches(self._written[at])]

    def require_if_plain(self, name: str, *used: str, or_who: bool = False) -> None:
        """Raise if the optional column `name` is missing beside one that is plainly it.

        Args:
            used: Columns that have another use.
            or_who: Count a column that says whose each row is, such as `user_id`.
        """
        if self.has(name) or self.is_denied(name):
            return
        spare = [self._written[at] for at in self._other_positions([*used, *self._renames])]
        keys = {name_key(header): header for header in spare}
        found = [key for key in keys if re.fullmatch(_PLAINLY[name], key)]
        found += difflib.get_close_matches(name_key(name), keys, 1, _MISTYPED)
        found += [key for key in keys if or_who and re.fullmatch(_WHO, key)]
        if found:
            header = keys[found[0]]
            entry = shlex.quote(f"{name}={header}")
            raise InputError(
                f"{self.name} has no column {name!r}, but it has {header!r}. If that is the "
                f"{name.replace('_', ' ')}, say so: --column {entry} (columns={{{name!r}: "
                f"{header!r}}} in Python). If there is none: --column {name}= ({name!r}: '')."
            )
