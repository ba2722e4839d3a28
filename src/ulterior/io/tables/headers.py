"""Finds a table's columns by name."""

import difflib
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, suggestion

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
        self._positions: dict[str, list[int]] = {}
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
