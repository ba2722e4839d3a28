"""The Ray side of `parts`. Ray schedules the work, and repeats it when a worker is lost.

Everything travels as bytes. Ray would otherwise hand out arrays that are read-only, for which
every kernel would have to be compiled again.
"""

import functools
import os
import secrets
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from ulterior.core.cluster.connection import connect, ray, require_connection
from ulterior.core.cluster.parts import Answer, Held, State
from ulterior.core.errors import InputError, UlteriorError

_RETRIES = 3
_ASKS_OF_A_SILENT_WORKER = 60
_PARTS_QUEUED_FOR_A_CORE = 4
_SECONDS_BETWEEN_CHECKS = 1.0
# A holder books only a sliver of a core, so that it finds room elsewhere if its machine is lost.
_HOLDERS_BOOKING = 0.01


class ClusterError(UlteriorError, RuntimeError):
    """The cluster could not finish the work."""


@dataclass
class Traffic:
    """The bytes of work and answers that have passed, without Ray's own framing.

    Attributes:
        placed: What workers were given to keep.
        sent, received: Everything else.
    """

    placed: int = 0
    sent: int = 0
    received: int = 0


traffic = Traffic()


class Cluster:
    """The Ray cluster to which this process is connected."""

    @classmethod
    def at(cls, address: str) -> Self:
        connect(address)
        return cls()

    def cores(self) -> dict[str, int]:
        """Return the number of cores on each living machine that offers any, by its id."""
        require_connection()
        offered = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
        if not (cores := {node: int(count) for node, count in offered.items() if count >= 1}):
            raise ClusterError("The Ray cluster has no machine that offers a core. Add one.")
        return cores

    def map(
        self, function: Callable[..., Answer], shared: Any, parts: Iterable[Any]
    ) -> Iterator[Answer]:
        # By default Ray queues parts beside the driver for seconds before it tries other machines.
        task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_run_part)
        # Inside a list, Ray passes the reference and leaves it to the worker to fetch.
        key, job = secrets.token_hex(8), [_place((function, shared))]
        started = (task.remote(key, job, _send(part)) for part in parts)
        queue = deque(islice(started, _PARTS_QUEUED_FOR_A_CORE * sum(self.cores().values())))
        try:
            while queue:
                answer = self.receive(queue[0])
                queue.popleft()
                queue.extend(islice(started, 1))
                yield answer
                require_connection()
        finally:
            for unwanted in queue if ray.is_initialized() else ():
                ray.cancel(unwanted)

    def hold(self, build: Callable[..., State], shared: Any, parts: Sequence[Any]) -> Held[State]:
        cores, job = self.cores(), _place((build, shared))
        turns = sorted(
            (turn, at, node) for at, node in enumerate(cores) for turn in range(cores[node])
        )
        homes = [turns[index % len(turns)][-1] for index in range(len(parts))]
        given, neighbours = [_place(part) for part in parts], Counter(homes)
        kind = ray.remote(num_cpus=_HOLDERS_BOOKING, max_restarts=-1, max_task_retries=_RETRIES)(
            _Holder
        )
        near = functools.partial(
            ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy, soft=True
        )
        holders = [
            kind.options(scheduling_strategy=near(home)).remote(
                max(cores[home] // neighbours[home], 1)
            )
            for home in homes
        ]
        # Each question says where the part lies, for a holder that has had to start again.
        return _HeldOnRay(self, {h: [job, part] for h, part in zip(holders, given, strict=True)})

    def receive(self, reference: Any) -> Any:
        """Return a worker's answer, or raise its error."""
        try:
            while not ray.wait([reference], timeout=_SECONDS_BETWEEN_CHECKS)[0]:
                self.cores()  # With no machine left, Ray would wait for ever.
            packed = ray.get(reference)
        except ray.exceptions.RayError as error:
            raise _explained(error) from error
        traffic.received += len(packed)
        answer, cautions = ray.cloudpickle.loads(packed)
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        return answer


class _HeldOnRay(Held[State]):
    def __init__(self, cluster: Cluster, holders: dict[Any, list[Any]]) -> None:
        self._cluster, self._holders = cluster, holders

    def each(self, function: Callable[..., Answer], *arguments: Any) -> list[Answer]:
        require_connection()
        question = _send((function, arguments), copies=len(self._holders))
        asked = [holder.answer.remote(question, placed) for holder, placed in self._holders.items()]
        return [self._answer(*pair, question) for pair in zip(self._holders, asked, strict=True)]

    def _answer(self, holder: Any, reference: Any, question: bytes) -> Any:
        """Ray uses up its retries before it has noticed that a machine is gone, so ask again."""
        for _ in range(_ASKS_OF_A_SILENT_WORKER):
            try:
                return self._cluster.receive(reference)
            except ClusterError as error:
                if not isinstance(error.__cause__, ray.exceptions.ActorUnavailableError):
                    raise
            time.sleep(_SECONDS_BETWEEN_CHECKS)
            reference = holder.answer.remote(question, self._holders[holder])
        return self._cluster.receive(reference)

    def close(self) -> None:
        for holder in self._holders if ray.is_initialized() else ():
            ray.kill(holder)
        self._holders = {}


def _pack(value: Any) -> bytes:
    try:
        return bytes(ray.cloudpickle.dumps(value))
    except (TypeError, ray.cloudpickle.pickle.PicklingError) as error:
        raise InputError(
            f"This work cannot be sent to a Ray worker: {error}. Open files, locks and "
            "connections inside the function that uses them."
        ) from error


def _place(value: Any) -> Any:
    packed = _pack(value)
    traffic.placed += len(packed)
    return ray.put(packed)


def _send(value: Any, copies: int = 1) -> bytes:
    packed = _pack(value)
    traffic.sent += copies * len(packed)
    return packed


def _explained(error: Exception) -> BaseException:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    if isinstance(cause, ModuleNotFoundError):
        return ClusterError(f"A Ray worker lacks {cause.name}. Install it on every machine.")
    if isinstance(cause, BaseException) and not isinstance(cause, ray.exceptions.RayError):
        return cause
    return ClusterError(
        f"The Ray cluster could not finish the work: {str(cause).strip().splitlines()[0]} "
        "A worker that is lost again and again is most often short of memory."
    )


# What follows runs on the workers.

_job_in_hand: dict[str, Any] = {}


def _run_part(key: str, job: list[Any], part: bytes) -> bytes:
    os.environ["ULTERIOR_THREADS"] = "1"
    if key not in _job_in_hand:
        _job_in_hand.clear()
        _job_in_hand[key] = ray.cloudpickle.loads(ray.get(job[0]))
    function, shared = _job_in_hand[key]
    return _answered(lambda: function(shared, ray.cloudpickle.loads(part)))


class _Holder:
    def __init__(self, threads: int) -> None:
        os.environ["ULTERIOR_THREADS"] = str(threads)
        self._state: Any = None

    def answer(self, question: bytes, placed: list[Any]) -> bytes:
        function, arguments = ray.cloudpickle.loads(question)
        return _answered(lambda: function(self._built(placed), *arguments))

    def _built(self, placed: list[Any]) -> Any:
        if self._state is None:
            (build, shared), part = map(ray.cloudpickle.loads, ray.get(placed))
            self._state = build(shared, part)
        return self._state


def _answered(work: Callable[[], Any]) -> bytes:
    with warnings.catch_warnings(record=True) as caught:
        answer = work()
    return _pack((answer, [caution.message for caution in caught]))
