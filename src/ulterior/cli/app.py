"""The `ulterior` command. Each subcommand's module is imported only when it is run."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, Group, Parameter

from ulterior.cli.terminal import print_error, showing_progress
from ulterior.core.errors import UlteriorError
from ulterior.core.resources import ran_out
from ulterior.core.threads import thread_count

_COMMANDS = {
    "Find a reward": {
        "demo": ("demo:demo", "Simulate three experts, and recover their rewards."),
        "fit": ("fit:fit", "Find the reward behind a log of decisions."),
        "irl": ("policies:irl", "Find the reward behind demonstrations, given a simulator."),
        "routes": ("routes:app", "Fit route choice to trips; predict routes and flows."),
    },
    "Question a fit": {
        "check": ("analyse:check", "Does it predict? Held-out data, or cross-validation."),
        "counts": ("analyse:counts", "Observed against expected features and actions."),
        "compare": ("analyse:compare", "Several fits in one table, or a likelihood-ratio test."),
        "ratios": ("analyse:ratios", "Weights in units of one of them."),
        "bootstrap": ("analyse:bootstrap", "Errors from resampled episodes or trips."),
        "discount": ("analyse:discount", "Estimate the discount."),
        "predict": ("fit:predict", "Choice probabilities for new rows of a panel."),
        "what-if": ("what_if:what_if", "Predict the effect of a change."),
        "elasticities": ("what_if:elasticities", "How shares and flows respond to 1% more."),
        "groups": ("analyse:groups", "Weights that differ by a column."),
        "classes": ("analyse:classes", "Weights that differ by latent class."),
        "random": ("analyse:random", "Weights that differ by person: mixed logit."),
        "drift": ("analyse:drift", "Weights that change smoothly over time."),
    },
    "Show a result": {
        "report": ("present:report", "Write one self-contained page."),
        "plot": ("present:plot", "Draw one picture."),
        "export": ("present:export", "Write its table as CSV, Parquet, Markdown or LaTeX."),
    },
    "Plan and learn": {
        "solve": ("solve:solve", "Find an MDP's best policy, with a bound on the error."),
        "train": ("policies:train", "Train a policy on a Gymnasium environment."),
        "clone": ("policies:clone", "Learn a policy by copying decisions."),
        "evaluate": ("policies:evaluate", "Measure a saved policy's mean return."),
        "bandit": ("bandit:app", "Simulate bandits; learn and evaluate from their logs."),
    },
}


def _shown_default(value: object) -> str | None:
    """Return a default for the help, unless it only means that the option was left out."""
    return None if value is None or value is False or value == () else str(value)


app = App(
    name="ulterior",
    help="Find the reward behind observed decisions.",
    default_parameter=Parameter(negative=(), show_default=_shown_default),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
for _heading, _commands in _COMMANDS.items():
    _group = Group.create_ordered(_heading)
    for _place, (_name, (_target, _help)) in enumerate(_commands.items()):
        app.command(
            f"ulterior.cli.{_target}", name=_name, help=_help, group=_group, sort_key=_place
        )


def _leave_garbage() -> None:
    """Save up to 0.5 s at exit, unless a user's environment may have left a file to be closed."""
    if "ulterior.cli.policies" not in sys.modules:  # Only its commands take an environment.
        gc.freeze()


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does: checkpoints are saved, and workers ended."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and turn a fault in its input into one message and a non-zero exit."""
    if arguments is None:  # The process is ours.
        atexit.register(_leave_garbage)
        signal.signal(signal.SIGTERM, _terminate)
    try:
        if "numpy" not in sys.modules:  # Its BLAS would take the machine's cores, not the job's.
            os.environ.setdefault("OMP_NUM_THREADS", str(thread_count()))
        with showing_progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_error(f"warning: {message}")
            app(arguments)
    except KeyboardInterrupt as stop:
        print_error("Interrupted.")
        sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
    except Exception as error:
        if ran_out(error):
            print_error("Out of memory. Give this job more, or use fewer rows or a smaller model.")
        elif isinstance(error, UlteriorError):
            print_error(str(error))
        else:
            raise
        sys.exit(1)
