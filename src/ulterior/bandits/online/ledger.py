"""What a live bandit remembers about single decisions."""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.types import Floats, Ints

Ticket: TypeAlias = tuple[int, int, float, bytes]
"""A decision that awaits its reward: its id, arm index, propensity and context (raw floats)."""


@dataclass
class Ledger(Saveable):
    """A growing list of decisions, packed as rows of (arm, propensity, reward, context)."""

    width: int = 3
    cells: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.cells) // self.width

    def append(self, arm: int, propensity: float, reward: float, context: bytes) -> None:
        self.width = 3 + len(context) // self.cells.itemsize
        self.cells.extend((arm, propensity, reward))
        self.cells.frombytes(context)

    def set_reward(self, row: int, reward: float) -> None:
        self.cells[row * self.width + 2] = reward

    def columns(self, n_rows: int | None = None) -> tuple[Ints, Floats, Floats, Floats]:
        """Return copies of the arms, rewards, propensities and contexts of the first rows."""
        rows = np.array(self.cells).reshape(-1, self.width)[:n_rows]
        return rows[:, 0].astype(np.int64), rows[:, 2].copy(), rows[:, 1].copy(), rows[:, 3:].copy()

    def saved_fields(self) -> dict[str, Any]:
        return {"width": self.width, "cells": np.array(self.cells)}

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["width"], array("d", fields["cells"].tobytes()))


class Waiting:
    """The decisions that await their rewards, found at once by arm or by arm and context.

    Attributes:
        lone: A ticket that is filed only once somebody looks. Most are taken back before that.
        n_filed: How many others there are.
    """

    def __init__(self, tickets: Iterable[Ticket] = ()) -> None:
        self._by_arm: defaultdict[int, OrderedDict[int, Ticket]] = defaultdict(OrderedDict)
        self._by_context: defaultdict[tuple[int, bytes], OrderedDict[int, Ticket]]
        self._by_context = defaultdict(OrderedDict)
        self.lone: Ticket | None = None
        self.n_filed = 0
        for ticket in sorted(tickets):
            self.add(ticket)

    def tickets(self) -> list[Ticket]:
        """Return them all, the oldest first."""
        return sorted(ticket for tickets in self._filed().values() for ticket in tickets.values())

    def add(self, ticket: Ticket) -> None:
        id_, arm, _, context = ticket
        self._filed()[arm][id_] = ticket
        self.n_filed += 1
        if context:
            self._by_context[arm, context][id_] = ticket

    def take_by_id(self, id_: int) -> Ticket | None:
        for tickets in self._filed().values():
            if id_ in tickets:
                return self._forget(tickets.pop(id_))
        return None

    def take_oldest(self, arm: int, context: bytes | None) -> Ticket | None:
        """Remove and return an arm's oldest ticket, with this context if one is given."""
        tickets = self._filed()[arm]
        if context:
            alike = self._by_context.get((arm, context))
            return self._forget(tickets.pop(next(iter(alike)))) if alike else None
        return self._forget(tickets.popitem(False)[1]) if tickets else None

    def is_mixed(self, arm: int) -> bool:
        """Return whether an arm's tickets differ in their contexts, where they have any."""
        if len(tickets := self._filed()[arm]) < 2:
            return False
        return len(self._by_context[arm, next(iter(tickets.values()))[3]]) < len(tickets)

    def _filed(self) -> defaultdict[int, OrderedDict[int, Ticket]]:
        if ticket := self.lone:
            self.lone = None
            self.add(ticket)
        return self._by_arm

    def _forget(self, ticket: Ticket) -> Ticket:
        id_, arm, _, context = ticket
        self.n_filed -= 1
        if context:
            del (alike := self._by_context[arm, context])[id_]
            if not alike:
                del self._by_context[arm, context]
        return ticket

    def pack(self) -> tuple[Ints, Ledger]:
        """Return the tickets in a form that can be saved."""
        ids, ledger = [], Ledger()
        for id_, arm, propensity, context in self.tickets():
            ids.append(id_)
            ledger.append(arm, propensity, np.nan, context)
        return np.array(ids, np.int64), ledger

    @classmethod
    def unpack(cls, ids: Ints, ledger: Ledger) -> Self:
        arms, _, propensities, contexts = ledger.columns()
        columns = ids.tolist(), arms.tolist(), propensities.tolist(), map(bytes, contexts)
        return cls(zip(*columns, strict=True))
