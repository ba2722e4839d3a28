"""The `ulterior` command. Each subcommand's module is imported only when it is run."""

import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, Parameter

from ulterior.cli.terminal import print_error, showing_progress
from ulterior.core.errors import UlteriorError

_COMMANDS = {
    "demo": "demo:demo",
    "fit": "fit:fit",
    "routes": "routes:app",
    "solve": "solve:solve",
    "train": "train:train",
    "clone": "clone:clone",
    "evaluate": "evaluate:evaluate",
    "bandit": "bandit:app",
}

app = App(
    name="ulterior",
    help="Find the reward behind observed decisions.",
    default_parameter=Parameter(negative=()),
    result_action="return_none",
)
for _name, _target in _COMMANDS.items():
    app.command(f"ulterior.cli.{_target}", name=_name)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and turn a fault in its input into one message and a non-zero exit."""
    try:
        with showing_progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_error(f"warning: {message}")
            app(arguments)
    except UlteriorError as error:
        print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        print_error("Interrupted.")
        sys.exit(130)
