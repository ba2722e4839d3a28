"""Finds the GPU, works on it in 64 bits, and refuses a job that it has no room for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError, TooLargeError
from ulterior.core.resources import free_memory
from ulterior.core.types import Floats
from ulterior.model.features import Features

Device: TypeAlias = Literal["cpu", "gpu"]

PLATFORM = "gpu"
"""The platform of JAX that "gpu" stands for. The tests make it "cpu"."""

_INSTALL = 'pip install "ulterior[gpu]", or use the CPU.'


def linear(weights: Any, features: Any) -> Any:
    return features @ weights


@dataclass(frozen=True, eq=False)
class Parametric:
    """Rewards function(parameters, φ), for a function on JAX's arrays that outlives them."""

    features: Features
    parameters: Floats
    function: Callable[[Any, Any], Any] = linear


def uses_gpu(device: Device) -> bool:
    """Return whether a GPU is asked for, or raise if it is and there is none."""
    check_choice("device", device, ("cpu", "gpu"))
    return device == "gpu" and _gpu() is not None


def _gpu() -> Any:
    if not (find_spec("jax") and hasattr(jax := import_module("jax"), "enable_x64")):
        raise InputError(f"A GPU needs Linux, and JAX 0.8 or later: {_INSTALL}")
    # With no card, JAX's CUDA build logs a traceback, which the error below makes needless.
    log = logging.getLogger("jax._src.xla_bridge")
    was_disabled, log.disabled = log.disabled, True
    try:
        return jax.local_devices(backend=PLATFORM)[0]
    except (RuntimeError, AssertionError) as error:  # The second, if JAX_PLATFORMS is cuda alone.
        raise InputError(
            f"JAX finds no GPU. It needs an NVIDIA card, its driver and Linux; then {_INSTALL}"
        ) from error
    finally:
        log.disabled = was_disabled


@contextmanager
def on_gpu() -> Iterator[None]:
    """Have JAX use the GPU and 64 bits, in this thread and within this block or function alone."""
    gpu, jax = _gpu(), import_module("jax")
    try:
        with (
            jax.enable_x64(True),
            jax.default_device(gpu),
            # A user may have made these strict, for code of their own.
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TooLargeError(
            "The GPU ran out of memory. Free it of other work, or use a smaller model or the CPU."
        ) from error


def free_room() -> float:
    """Return the bytes that JAX may still take on the GPU."""
    stats = _gpu().memory_stats() or {}
    if not stats.get("bytes_limit"):  # Then the device has no memory apart from the machine's.
        return free_memory()
    return float(stats["bytes_limit"] - stats["bytes_in_use"])


def require_room(n_bytes: float, job: str, remedy: str = "Use the CPU.") -> None:
    """Raise `TooLargeError` with the estimate unless the GPU has `n_bytes` more."""
    if n_bytes > (free := free_room()):
        raise TooLargeError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB on the GPU, "
            f"and {free / 1e9:,.1f} GB is free. {remedy}"
        )
