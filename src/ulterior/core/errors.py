"""The errors and warnings that users are meant to see."""


class UlteriorError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""


class InputError(UlteriorError, ValueError):
    """Bad input. The message gives the place, the value and the remedy."""


class UnboundedError(InputError):
    """The total reward asked for is infinite or undefined."""


class TooLargeError(UlteriorError, MemoryError):
    """A job that would not fit in memory, refused before it starts."""


class ConvergenceError(UlteriorError, RuntimeError):
    """An iteration reached its cap with no usable answer."""


class ClusterError(UlteriorError, RuntimeError):
    """A Ray cluster could not finish the work."""


class UlteriorWarning(UserWarning):
    """The work went on, but with something assumed, left out or short of what was asked."""


class ConvergenceWarning(UlteriorWarning):
    """An iteration stopped early; the result says so too."""
