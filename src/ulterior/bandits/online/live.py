"""What every bandit does in live use: decide, await rewards, keep a log, save and resume."""

import copy
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from ulterior.bandits.log import (
    LARGEST_CONTEXT,
    Arms,
    Log,
    check_arms,
    check_contexts,
    in_order,
    names_in,
)
from ulterior.bandits.online import rules
from ulterior.bandits.online.ledger import Ledger, Ticket, Waiting
from ulterior.bandits.online.rules import ACTIVE, COUNT, LATECOMER, N_ACTIVE, PULLS, TOTAL, Stream
from ulterior.core.archive.file import Revision, load, revision_at
from ulterior.core.arrays import as_floats
from ulterior.core.checks import Range, check_count, check_range, reward_fault
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.files import FilePath, locked
from ulterior.core.frames import same_rows
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Seed
from ulterior.model.labels import Labels

T = TypeVar("T")

UNASKED = -1
"""The id on a ticket for a reward that follows no decision of this bandit's."""

# These are made again on loading.
_SCRATCH = "_indices", "_revisions", "_classifier", "_predictor", "_upcoming", "_scored"


class Decision(NamedTuple):
    """One choice: its `id` (counted from 0), the `arm`, and the probability that it had."""

    id: int
    arm: Any
    propensity: float


class Bandit(Exportable, ABC):
    """The interface of every bandit. All its methods may be called from several threads.

    Args:
        arms: The number of arms, or their labels.
        reward_range: The lowest and highest possible rewards.
        log: Whether to keep every decision, for `log()`.
        seed: Fixes the random draws.
    """

    _never_changed: tuple[str, ...] = ()  # Attributes whose values copies may share.
    _names: list[str] | None = None  # The features', from the first context that names them.

    def __init__(
        self, arms: Arms, *, reward_range: Range = (0.0, 1.0), log: bool = False, seed: Seed = None
    ) -> None:
        self.reward_range = check_range(reward_range)
        self._labels = check_arms(arms)
        self._indices = {label: index for index, label in enumerate(self._labels)}
        self._table = np.zeros((rules.N_ROWS, len(self._labels)))
        self._table[ACTIVE] = 1
        self._settings = np.zeros(rules.N_SETTINGS)
        self._settings[N_ACTIVE] = len(self._labels)
        self._stream = rules.new_streams(seed)
        self._n_decisions = 0
        self._n_features: int | None = None
        self._waiting = Waiting()
        self._journal = Ledger() if log else None
        self._revisions: dict[Path, Revision | None] = {}  # Of its files, when last seen.
        self._lock = threading.RLock()
        self._compiled: Any = None  # Any kernels that a subclass has found for these arrays.

    @abstractmethod
    def _pull(self, context: bytes, exact: bool) -> tuple[int, float]:
        """Return an arm's index and its propensity, which may be NaN unless `exact`."""

    def _learn(self, ticket: Ticket, reward: float) -> None:
        """Take in a reward, scaled to [0, 1]."""
        rules.record_reward(self._table, self._settings, self._stream, ticket[1], reward)

    # Deciding

    def choose(self, context: Any = None) -> Any:
        """Return the arm to play. A multi-armed bandit uses a context only for its log."""
        with self._lock:
            return self._labels[self._issue(context, self._journal is not None)[1]]

    def decide(self, context: Any = None) -> Decision:
        """Like `choose`, but with the propensity, and an id to which a late reward is credited."""
        with self._lock:
            id_, arm, propensity, _ = self._issue(context, True)
            return Decision(id_, self._labels[arm], propensity)

    def choose_many(self, contexts: Any) -> list[Any]:
        """Return an arm for each row of `contexts` or, given a number, that many arms."""
        with self._lock:
            return self._for_each(self.choose, self._batch(contexts))

    def decide_many(self, contexts: Any) -> list[Decision]:
        """Return a decision for each row of `contexts` or, given a number, that many."""
        with self._lock:
            return self._for_each(self.decide, self._batch(contexts))

    def _for_each(self, decide: Callable[[Any], T], contexts: Floats | list[None]) -> list[T]:
        return [decide(context) for context in contexts]

    def _batch(self, contexts: Any) -> Floats | list[None]:
        if np.isscalar(contexts):
            return [None] * check_count("The number of decisions", contexts, least=0)
        rows = check_contexts(contexts, self._n_features, self._names)
        if self._names is None and len(rows) and (names := names_in(contexts)):
            self._encode(dict(zip(names, rows[0], strict=True)))
        return rows

    def _issue(self, context: Any, exact: bool) -> Ticket:
        raw = b"" if context is None and self._n_features == 0 else self._encode(context)
        arm, propensity = self._pull(raw, exact)
        self._waiting.add(ticket := (self._n_decisions, arm, propensity, raw))
        self._n_decisions += 1
        if self._journal is not None:
            self._journal.append(arm, propensity, math.nan, raw)
        return ticket

    def _encode(self, context: Any) -> bytes:
        """Return a checked copy of a context. The first one fixes the number of features."""
        names = self._names
        if not isinstance(context, (np.ndarray, list)):
            names = names or names_in([context])
            context = () if context is None else in_order(context, names)
        values = as_floats("The context", context)
        if values.ndim != 1 or self._n_features not in (None, len(values)):
            raise InputError(
                f"The context has shape {values.shape}; give one flat list of numbers"
                + ("." if self._n_features is None else f", {self._n_features} as before.")
            )
        if len(values) and not np.abs(values).max() < LARGEST_CONTEXT:
            check_contexts([values])
        if self._n_features is None:
            self._begin(len(values))
        self._names = names
        return values.tobytes()

    def _begin(self, n_features: int) -> None:
        self._n_features = n_features

    # Rewards

    def update(self, arm: Any, reward: float, context: Any = None) -> None:
        """Report the reward of a `Decision`, or of the oldest unrewarded choice of `arm`.

        Give the `context` of that choice if several with different contexts are waiting. A bad
        call changes nothing.
        """
        reward = self._checked(reward)
        with self._lock:
            self._settle(self._claim(arm, context), reward)

    def credit(self, decision_id: int, reward: float) -> None:
        """Report the reward of the decision with this id, however late."""
        reward = self._checked(reward)
        with self._lock:
            self._settle(self._claim_by_id(decision_id), reward)

    def update_many(self, arms: Iterable[Any], rewards: Any, contexts: Any = None) -> None:
        """Call `update` for each arm or `Decision`. If one is refused, none takes effect."""
        given = {"arms": arms, "rewards": rewards, "contexts": contexts}
        arms, rewards, contexts = same_rows(given)
        arms, rewards = list(arms), [self._checked(reward) for reward in rewards]
        with self._lock:
            contexts = list(self._batch(len(arms) if contexts is None else contexts))
            if not len(arms) == len(rewards) == len(contexts):
                raise InputError(
                    f"There are {len(arms):,} arms, {len(rewards):,} rewards and "
                    f"{len(contexts):,} contexts; give one of each for every decision."
                )
            tickets: list[Ticket] = []
            try:
                for arm, context in zip(arms, contexts, strict=True):
                    tickets.append(self._claim(arm, context))
            except BaseException:
                claimed = [ticket for ticket in tickets if ticket[0] != UNASKED]
                self._waiting = Waiting(claimed + self._waiting.tickets())
                raise
            for ticket, reward in zip(tickets, rewards, strict=True):
                self._settle(ticket, reward)

    def discard(self, decision_id: int) -> None:
        """Stop waiting for a reward that will never be known."""
        with self._lock:
            self._table[PULLS, self._claim_by_id(decision_id)[1]] -= 1

    def _checked(self, reward: Any) -> float:
        try:
            if self.reward_range[0] <= (value := float(reward)) <= self.reward_range[1]:
                return value
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(f"Cannot update: {reward_fault(reward, self.reward_range)}")

    def _claim(self, arm: Any, context: Any) -> Ticket:
        """Remove and return the ticket to which a reward belongs."""
        if type(arm) is Decision:
            return self._claim_by_id(arm.id)
        index = self._index(arm)
        raw = None if context is None else self._encode(context)
        if self._n_features and raw is None and self._waiting.is_mixed(index):
            raise InputError(
                f"Several choices of arm {arm!r} await rewards. Say which this is: give its "
                "context too, or use decide() and pass the Decision to update()."
            )
        return self._waiting.take_oldest(index, raw) or self._unasked(index, raw)

    def _unasked(self, arm: int, context: bytes | None) -> Ticket:
        return UNASKED, arm, math.nan, context or b""

    def _claim_by_id(self, id_: int) -> Ticket:
        if ticket := self._waiting.take_by_id(id_):
            return ticket
        if check_count("The decision's id", id_, least=0) < self._n_decisions:
            raise InputError(f"Decision {id_} has had its reward already, or was discarded.")
        raise InputError(f"There is no decision {id_}; {self._n_decisions:,} have been made.")

    def _settle(self, ticket: Ticket, reward: float) -> None:
        low, high = self.reward_range
        self._learn(ticket, (reward - low) / (high - low))
        if self._journal is not None and ticket[0] != UNASKED:
            self._journal.set_reward(ticket[0], reward)

    # Arms

    @property
    def arms(self) -> list[Any]:
        """The labels of the arms in play."""
        with self._lock:
            return [self._labels[index] for index in np.flatnonzero(self._table[ACTIVE])]

    def add_arm(self, label: Any) -> None:
        """Put a new arm in play, or a retired one with its record."""
        with self._lock:
            index = int(self._all_arms().find(check_arms([label]))[0])
            if index < 0:
                self._labels, index = check_arms([*self._labels, label]), len(self._labels)
                self._indices[self._labels[index]] = index
                self._widen()
            elif self._table[ACTIVE, index]:
                raise InputError(f"The arm {label!r} is already in play.")
            self._table[ACTIVE, index] = 1
            self._settings[N_ACTIVE] += 1

    def retire_arm(self, label: Any) -> None:
        """Never choose this arm again. Its late rewards are still accepted."""
        with self._lock:
            if not self._table[ACTIVE, index := self._index(label)]:
                raise InputError(f"The arm {label!r} is already retired.")
            if self._settings[N_ACTIVE] == 1:
                raise InputError(f"The arm {label!r} is the last in play; add another first.")
            self._table[ACTIVE, index] = 0
            self._settings[N_ACTIVE] -= 1

    def _widen(self) -> None:
        """Make room for one more arm."""
        self._table = np.pad(self._table, ((0, 0), (0, 1)))
        self._table[LATECOMER, -1] = 1

    def _all_arms(self, first: int | None = None) -> Labels:
        labels = self._labels[:first]
        return Labels.of(labels, len(labels), "arm")

    def _index(self, label: Any) -> int:
        try:
            return self._indices[label]
        except (KeyError, TypeError):
            if (index := int(self._all_arms().find([str(label)])[0])) >= 0:
                return index
        arms = listing(map(repr, self._labels), 10)
        raise InputError(f"There is no arm {label!r}; the arms are {arms}.")

    # The record

    @property
    def pending(self) -> list[int]:
        """The ids of the decisions that await their rewards, the oldest first."""
        with self._lock:
            return [ticket[0] for ticket in self._waiting.tickets()]

    def log(self, pending: float | Literal["drop"] | None = None) -> Log:
        """Return every decision so far, in order, with its context, propensity and reward.

        Args:
            pending: The reward to assume where none has arrived (0 if only clicks are reported),
                or "drop" to leave those decisions out. Either can bias an estimate, so it must be
                given if there are any.
        """
        with self._lock:
            if self._journal is None:
                raise InputError("This bandit keeps no log; create it with log=True.")
            features = tuple((name, None) for name in self._names) if self._names else None
            log = Log(self._all_arms(), *self._journal.columns(), self.reward_range, features)
            waiting = self.pending
        if waiting and pending is None:
            raise InputError(
                f"No reward has arrived for {counted(len(waiting), 'decision')}. Say what that "
                'means: log(pending=0) for a reward of 0, or log(pending="drop") to leave them out.'
            )
        if pending not in (None, "drop"):
            log.rewards[waiting] = self._checked(pending)
        return log.take(np.flatnonzero(~np.isnan(log.rewards)))

    def table(self) -> Columns:
        """Return each arm's pulls and mean reward."""
        low, high = self.reward_range
        with self._lock:
            labels = list(self._labels)
            active, pulls, count, total = self._table[[ACTIVE, PULLS, COUNT, TOTAL]]
        return {
            "arm": labels,
            "pulls": pulls.astype(np.int64),
            "rewards": count.astype(np.int64),
            "mean_reward": low + (high - low) * total / np.where(count > 0, count, np.nan),
            "retired": active == 0,
        }

    def title(self) -> str:
        return repr(self)

    def finding(self) -> str:
        table = self.table()
        if not table["rewards"].any():
            return "No reward has arrived yet."
        best = int(np.nanargmax(table["mean_reward"]))
        return (
            f"So far, arm {table['arm'][best]} has the highest mean reward: "
            f"{table['mean_reward'][best]:.4g}, from {counted(table['rewards'][best], 'reward')}."
        )

    def __repr__(self) -> str:
        sizes = counted(len(self.arms), "arm"), counted(self._n_decisions, "decision")
        return f"{type(self).__name__}({', '.join(sizes)})"

    # Files and copies

    def save(self, path: FilePath) -> None:
        """Write this to `path`, unless the file has changed since this bandit read or wrote it."""
        with locked(path):
            present = revision_at(target := Path(path).resolve())
            if present is not None and present != self._revisions.get(target, present):
                raise InputError(
                    f"{path} has changed since this bandit was loaded or saved, and saving would "
                    "undo that. Save under another name, or load it again. To share one file, "
                    "work inside `with ulterior.bandits.updating(path) as bandit:`."
                )
            super().save(path)
            self.note_source(path, revision_at(path))

    def note_source(self, path: FilePath, revision: Revision | None) -> None:
        with self._lock:
            self._revisions[Path(path).resolve()] = revision

    def __getstate__(self) -> dict[str, Any]:
        """Return a snapshot that later decisions leave untouched."""
        with self._lock:
            state = {**vars(self), "_waiting": self._waiting.pack()}
            del state["_lock"], state["_compiled"]
            return {
                name: value if name in self._never_changed else copy.deepcopy(value)
                for name, value in state.items()
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_revisions": {}, **state}, _lock=threading.RLock(), _compiled=None)
        self._waiting = Waiting.unpack(*state["_waiting"])
        self._indices = {label: index for index, label in enumerate(self._labels)}

    def saved_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self.__getstate__().items() if name not in _SCRATCH}

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        bandit = cls.__new__(cls)
        bandit.__setstate__(fields)
        return bandit

    def replica(self, stream: Stream) -> Self:
        """Return a copy that draws from `stream` and keeps no log, for one run of a simulation."""
        return self.from_saved_fields({**self.__getstate__(), "_stream": stream, "_journal": None})


@contextmanager
def updating(path: FilePath) -> Iterator[Bandit]:
    """Yield the bandit in `path`, and save it when the block ends. Other processes wait their turn.

    If the block raises an error, the file stays as it was.
    """
    with locked(path):
        if not isinstance(bandit := load(path), Bandit):
            raise InputError(f"{path} holds a {type(bandit).__name__}, not a bandit.")
        yield bandit
        bandit.save(path)
