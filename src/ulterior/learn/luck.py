"""A stream of random numbers for each episode, which no other episode can disturb.

An episode therefore turns out the same whichever others run beside it, on whichever machine.
"""

from typing import Self

import numpy as np

from ulterior.core.types import Floats, Ints

_STEPS_AHEAD = 64


class Luck:
    """The generators of some episodes that run side by side, as the `Noise` of their policy."""

    def __init__(self, seeds: Ints) -> None:
        self.generators = [np.random.default_rng(seed) for seed in seeds.tolist()]
        self.reset_seeds: list[int] = (seeds % (2**31 - 2**16)).tolist()

    def of(self, running: Ints, step: int) -> Self:
        """Return the noise for these episodes. Steps must come in order, each with one draw."""
        self._running, self._step = running, step % _STEPS_AHEAD
        return self

    def gumbel(self, *, size: tuple[int, ...]) -> Floats:
        return self._next("gumbel", size[1:])

    def standard_normal(self, size: tuple[int, ...]) -> Floats:
        return self._next("standard_normal", size[1:])

    def _next(self, kind: str, shape: tuple[int, ...]) -> Floats:
        if self._step == 0:  # A call for each episode at each step would cost more than the policy.
            self._ahead: Floats = np.empty((_STEPS_AHEAD, len(self.generators), *shape))
            for episode in self._running.tolist():
                draw = getattr(self.generators[episode], kind)
                self._ahead[:, episode] = draw(size=(_STEPS_AHEAD, *shape))
        return np.asarray(self._ahead[self._step, self._running])
