"""The Ray side of `parts`: it joins a running cluster, and never starts one.

Ray schedules the work, and repeats it when a worker is lost. Everything travels as bytes: Ray would
otherwise hand out arrays that are read-only, for which every kernel would be compiled again.
"""

import importlib
import logging
import os
import secrets
import socket
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from ulterior.core.errors import ClusterError, InputError

try:
    ray: Any = importlib.import_module("ray")
except ModuleNotFoundError as error:
    raise InputError('Work on a cluster needs Ray: pip install "ulterior[ray]".') from error

_SECONDS_TO_ANSWER = 3.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"
_REMEDY = "Give the address that `ray start --head` printed."
_RETRIES = 3
_ASKS_OF_A_SILENT_WORKER = 60
_PARTS_QUEUED_FOR_A_CORE = 4
_SECONDS_BETWEEN_CHECKS = 1.0
# An actor books only a sliver of a core, so that it finds room elsewhere if its machine is lost.
_ACTORS_BOOKING = 0.01

_connected_by: set[str] = set()

traffic: Counter[str] = Counter()
"""The bytes "placed" with workers to keep, and otherwise "sent" or "received", without framing."""


def connect(address: str) -> None:
    """Connect this process until it ends, or fail within seconds. A connection is used again."""
    if ray.is_initialized():
        present = ray.get_runtime_context().gcs_address
        if address not in {"auto", present, *_connected_by}:
            raise InputError(
                f"This process is connected to the Ray cluster at {present}, not {address}. "
                "Give 'auto' to use it, or call ray.shutdown() first."
            )
        return
    # Ray would look up "auto" itself, and start a cluster if RAY_ADDRESS said "local".
    found = _running_cluster() if address == "auto" else address
    _check_answers(found)
    try:
        # Either hook may upload the working folder, as the first does under `uv run`.
        with patch.object(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
            ray.init(found, logging_level=logging.ERROR, log_to_driver=False, _skip_env_hook=True)
    except (OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"Cannot join the Ray cluster at {found}: {cause:.300}. This machine must be one of "
            f"its nodes: ray start --address {found} --num-cpus 0."
        ) from error
    _connected_by.clear()
    _connected_by.add(address)


def _require_connection() -> None:
    """Raise if the connection has been closed: most of Ray's calls would then start a cluster."""
    if not ray.is_initialized():
        raise InputError("ray.shutdown() was called while work on the cluster was unfinished.")


def _running_cluster() -> str:
    """Return the address in RAY_ADDRESS, or else that of a cluster with a node on this machine."""
    try:
        return str(ray._private.services.get_ray_address_from_environment("auto", None))
    except ConnectionError as error:
        raise InputError(f"No Ray cluster is running on this machine. {_REMEDY}") from error


def _check_answers(address: str) -> None:
    """Raise unless something there speaks Ray's protocol: Ray itself would try for minutes."""
    try:
        with socket.create_connection(_host_and_port(address), _SECONDS_TO_ANSWER) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_GREETING)
            reply = connection.recv(4)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"No Ray cluster answers at {address} ({cause}). {_REMEDY}") from error
    if reply[3:] != _HTTP2_SETTINGS:
        raise InputError(f"What answers at {address} is not a Ray cluster's head. {_REMEDY}")


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"The Ray address is {address!r}; write it as HOST:PORT, or auto. {_REMEDY}")


def cores_by_node() -> dict[str, int]:
    """Return the number of cores on each living machine that offers any, by its id."""
    _require_connection()
    offered = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
    if not (cores := {node: int(count) for node, count in offered.items() if count >= 1}):
        raise ClusterError("The Ray cluster has no machine that offers a core. Add one.")
    return cores


def map_tasks(function: Callable[..., Any], shared: Any, parts: Iterable[Any]) -> Iterator[Any]:
    """Yield `function(shared, part)` for each part in order, from a task for each."""
    # By default Ray queues parts beside the driver for seconds before it tries other machines.
    task = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_run_part)
    # Inside a list, Ray passes the reference and leaves it to the worker to fetch.
    key, job = secrets.token_hex(8), [_place((function, shared))]
    started = (task.remote(key, job, _pack(part)) for part in parts)
    queue = deque(islice(started, _PARTS_QUEUED_FOR_A_CORE * sum(cores_by_node().values())))
    try:
        while queue:
            answer = _receive(queue[0])
            queue.popleft()
            queue.extend(islice(started, 1))
            yield answer
            _require_connection()
    finally:
        for unwanted in queue if ray.is_initialized() else ():
            ray.cancel(unwanted)


@contextmanager
def actors(build: Callable[..., Any], shared: Any, parts: Sequence[Any]) -> Iterator[Any]:
    """Start an actor for each part, and yield `ask(function, arguments)`, which asks them all."""
    cores, job = cores_by_node(), _place((build, shared))
    turns = sorted((turn, at, node) for at, node in enumerate(cores) for turn in range(cores[node]))
    homes = [turns[index % len(turns)][-1] for index in range(len(parts))]
    given, neighbours = [[job, _place(part)] for part in parts], Counter(homes)
    remote = ray.remote(num_cpus=_ACTORS_BOOKING, max_restarts=-1, max_task_retries=_RETRIES)
    kind, near = remote(_Actor), ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    # Each question says where the part lies, for an actor that has had to start again.
    placed = {}
    for home, references in zip(homes, given, strict=True):
        threads = max(cores[home] // neighbours[home], 1)
        placed[kind.options(scheduling_strategy=near(home, soft=True)).remote(threads)] = references

    def ask(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        _require_connection()
        question = _pack((function, arguments), copies=len(placed))
        calls = [partial(actor.answer.remote, question, placed[actor]) for actor in placed]
        return list(map(_receive_patiently, [call() for call in calls], calls))

    try:
        yield ask
    finally:
        for actor in placed if ray.is_initialized() else ():
            ray.kill(actor)
        placed.clear()


def _receive(reference: Any) -> Any:
    """Return a worker's answer, or raise its error."""
    try:
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_CHECKS)[0]:
            cores_by_node()  # With no machine left, Ray would wait for ever.
        packed = ray.get(reference)
    except ray.exceptions.RayError as error:
        raise _explained(error) from error
    traffic["received"] += len(packed)
    answer, cautions = ray.cloudpickle.loads(packed)
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    return answer


def _receive_patiently(reference: Any, ask_again: Callable[[], Any]) -> Any:
    """Ray uses up its retries before it has noticed that a machine is gone, so ask again."""
    for _ in range(_ASKS_OF_A_SILENT_WORKER):
        try:
            return _receive(reference)
        except ClusterError as error:
            if not isinstance(error.__cause__, ray.exceptions.ActorUnavailableError):
                raise
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        reference = ask_again()
    return _receive(reference)


def _pack(value: Any, purpose: str = "sent", copies: int = 1) -> bytes:
    try:
        packed = bytes(ray.cloudpickle.dumps(value))
    except (TypeError, ray.cloudpickle.pickle.PicklingError) as error:
        raise InputError(
            f"This work cannot be sent to a Ray worker: {error}. Open files, locks and "
            "connections inside the function that uses them."
        ) from error
    traffic[purpose] += copies * len(packed)
    return packed


def _place(value: Any) -> Any:
    return ray.put(_pack(value, "placed"))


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


class _Actor:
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
