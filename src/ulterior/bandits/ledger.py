"""What a live bandit remembers about single decisions."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from ulterior.core.archive import Saveable
from ulterior.core.types import Floats, Ints

Ticket: TypeAlias = tuple[int, int, float, bytes]
"""A decision that awaits its reward: its id, arm index, propensity and context (raw floats)."""

Waiting: TypeAlias = list[OrderedDict[int, Ticket]]
"""For each arm, its tickets by id, the oldest first."""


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

    def columns(self) -> tuple[Ints, Floats, Floats, Floats]:
        """Return copies of the arms, rewards, propensities and contexts."""
        rows = np.array(self.cells).reshape(-1, self.width)
        return rows[:, 0].astype(np.int64), rows[:, 2].copy(), rows[:, 1].copy(), rows[:, 3:].copy()

    def saved_fields(self) -> dict[str, Any]:
        return {"width": self.width, "cells": np.array(self.cells)}

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["width"], array("d", fields["cells"].tobytes()))


def pack(waiting: Waiting) -> tuple[Ints, Ledger]:
    """Return the tickets in a form that can be saved."""
    ids, ledger = [], Ledger()
    for tickets in waiting:
        for id_, arm, propensity, context in tickets.values():
            ids.append(id_)
            ledger.append(arm, propensity, np.nan, context)
    return np.array(ids, np.int64), ledger


def unpack(ids: Ints, ledger: Ledger, n_arms: int) -> Waiting:
    """Undo `pack`."""
    waiting: Waiting = [OrderedDict() for _ in range(n_arms)]
    arms, _, propensities, contexts = ledger.columns()
    columns = ids.tolist(), arms.tolist(), propensities.tolist(), map(bytes, contexts)
    for ticket in zip(*columns, strict=True):
        waiting[ticket[1]][ticket[0]] = ticket
    return waiting
