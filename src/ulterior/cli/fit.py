"""`ulterior fit` and `ulterior predict`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

import ulterior as ul
from ulterior.cli import options
from ulterior.cli.terminal import check_out, deliver, delivering
from ulterior.core.errors import InputError

_MODEL, _READING, _FITTING = map(Group.create_ordered, ["Model", "Reading", "Fitting"])


@Parameter(name="*", group=_MODEL)
@dataclass(frozen=True, kw_only=True)
class _Model:
    """The options that make the MDP.

    Args:
        transitions: A table of state, action, next_state, probability, and perhaps step. By default
            they are counted from the log. At discount 0 or horizon 1 none are needed, and the
            features list the options on offer.
        start: A table of state, probability. Needed to match unordered draws.
        partial: When counting, a transitions table for the pairs that the log lacks.
        unavailable: When counting, a table of the state, action pairs that are not on offer.
        unseen_unavailable: When counting, take the pairs that the log lacks to be unavailable.
            Refused where absences by chance could move the weights.
    """

    transitions: Path | None = None
    discount: options.Discount = None
    horizon: options.Horizon = None
    final_values: options.FinalValues = None
    terminal: options.Terminal = ()
    start: Path | None = None
    partial: Annotated[Path | None, Parameter(name="--partial-transitions")] = None
    unavailable: Path | None = None
    unseen_unavailable: bool = False


@Parameter(name="*", group=_READING)
@dataclass(frozen=True, kw_only=True)
class _Reading:
    """The options for reading the log and the features.

    Args:
        use: The features to use, as a,b,log(c). By default, all of them.
        fill_zero: Read missing and blank features as zero.
        first_step: With a horizon, the step that means time 0.
        unordered: The rows are independent draws.
        episodes: Whether each episode "ended" with its last row, or was "cut" and went on unseen.
        frequency_weights: The column that says how many identical rows each one stands for.
        sampling_weights: The column of inverse probabilities of being in the sample.
        groups: A column of the log to keep in the saved fit, to compare groups. May be repeated.
    """

    use: str | None = None
    fill_zero: bool = False
    first_step: int | None = None
    unordered: bool = False
    episodes: Literal["cut", "ended"] | None = None
    frequency_weights: str | None = None
    sampling_weights: str | None = None
    groups: Annotated[tuple[str, ...], Parameter(name="--group")] = ()


@Parameter(name="*", group=_FITTING)
@dataclass(frozen=True, kw_only=True)
class _Fitting(options.Fitting):
    """The options of `maxent_irl`.

    Args:
        estimator: By default the likelihood, wherever the data allow it.
        constant: Where choices decide how long episodes last, fit a constant for each step. By
            default a model file does, and any other fit tests for one.
        solver: "gradient" takes plain steps on the matching objective, and mixes their policies.
        step_size: For the gradient solver. By default it finds a safe one.
        device: "gpu" needs an NVIDIA card, and the extra gpu.
    """

    estimator: Literal["likelihood", "matching"] | None = None
    constant: Annotated[bool | None, Parameter(negative="--no-constant")] = None
    solver: Literal["newton", "gradient"] = "newton"
    step_size: float | None = None
    device: Literal["cpu", "gpu"] = "cpu"


_DEFAULTS = _Model(), _Reading(), _Fitting()
_ONLY_FOR_TABLES = (
    "features transitions start final_values partial unavailable unseen_unavailable use fill_zero"
)


@delivering
def fit(
    steps: Path,
    /,
    *,
    model: Annotated[Path | None, Parameter(group=_MODEL)] = None,
    features: Annotated[Path | None, Parameter(group=_MODEL)] = None,
    mdp: _Model = _DEFAULTS[0],
    columns: Annotated[options.Renames, Parameter(group=_READING)] = (),
    reading: _Reading = _DEFAULTS[1],
    fitting: _Fitting = _DEFAULTS[2],
) -> Any:
    """Find the reward behind a log of decisions.

    Args:
        steps: The log: state, action, and perhaps episode, step, next_state. Or with --model, a
            raw panel.
        model: A TOML file that says how the panel's columns make states and features.
        features: Without --model, a table of state, perhaps action and step, then the features.
    """
    chosen = vars(mdp) | vars(reading) | fitting.chosen()
    chosen.update(features=features, columns=options.renamed(columns))
    if model is None and features is None:
        raise InputError("Give --model FILE for a raw panel, or a table of --features.")
    _check_device(fitting.device)
    for name in _ONLY_FOR_TABLES.split() if model else ():
        if chosen.pop(name):
            option = "partial-transitions" if name == "partial" else name.replace("_", "-")
            raise InputError(f"--{option} has no use with --model. Leave out one or the other.")
    return ul.fit_panel(steps, model, **chosen) if model else ul.fit_tables(steps, **chosen)


def _check_device(device: Literal["cpu", "gpu"]) -> None:
    """Refuse a GPU that is not there before any table is read."""
    from ulterior.plan.soft.device.runtime import uses_gpu

    uses_gpu(device)


def predict(
    fit: Path,
    rows: Path,
    /,
    *,
    columns: options.Renames = (),
    json: options.Json = False,
    out: Path | None = None,
) -> None:
    """Give the probability of each option in new rows of a panel.

    Args:
        fit: A file from `fit --model --out`.
        rows: A table with the columns that the model uses. It need not say what was chosen.
        out: Write row (counted from 0), action and probability, as CSV or Parquet.
    """
    check_out(out, fit, rows)
    result = ul.panels.predict(ul.load(fit), rows, columns=options.renamed(columns))
    if out is not None:
        ul.io.write_table(result.table(), out)
    deliver(result, json, None)
