"""Connects to a Ray cluster that is already running. Nothing here starts one."""

import importlib
import logging
import os
import socket
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from ulterior.core.errors import InputError

try:
    ray: Any = importlib.import_module("ray")
except ModuleNotFoundError as error:
    raise InputError('Work on a cluster needs Ray: pip install "ulterior[ray]".') from error

_SECONDS_TO_ANSWER = 3.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"
_REMEDY = "Give the address that `ray start --head` printed."

_connected_by: set[str] = set()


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


def require_connection() -> None:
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
