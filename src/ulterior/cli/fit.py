"""`ulterior fit`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from ulterior.cli import options
from ulterior.cli import terminal as display

_MODEL, _READING, _FITTING = map(Group.create_ordered, ["Model", "Reading", "Fitting"])


def fit(
    steps: Path,
    /,
    *,
    features: Annotated[Path, Parameter(group=_MODEL)],
    transitions: Annotated[Path | None, Parameter(group=_MODEL)] = None,
    discount: Annotated[options.Discount, Parameter(group=_MODEL)] = None,
    horizon: Annotated[options.Horizon, Parameter(group=_MODEL)] = None,
    terminal: Annotated[options.Terminal, Parameter(group=_MODEL)] = (),
    start: Annotated[Path | None, Parameter(group=_MODEL)] = None,
    partial_transitions: Annotated[Path | None, Parameter(group=_MODEL)] = None,
    unavailable: Annotated[Path | None, Parameter(group=_MODEL)] = None,
    unseen_unavailable: Annotated[bool, Parameter(group=_MODEL)] = False,
    use: Annotated[str | None, Parameter(group=_READING)] = None,
    fill_zero: Annotated[bool, Parameter(group=_READING)] = False,
    columns: Annotated[options.Renames, Parameter(group=_READING)] = (),
    first_step: Annotated[int | None, Parameter(group=_READING)] = None,
    unordered: Annotated[bool, Parameter(group=_READING)] = False,
    episodes: Annotated[Literal["cut", "ended"] | None, Parameter(group=_READING)] = None,
    frequency_weights: Annotated[str | None, Parameter(group=_READING)] = None,
    sampling_weights: Annotated[str | None, Parameter(group=_READING)] = None,
    group: Annotated[tuple[str, ...], Parameter(group=_READING)] = (),
    estimator: Annotated[
        Literal["likelihood", "matching"] | None, Parameter(group=_FITTING)
    ] = None,
    errors: Annotated[options.Errors, Parameter(group=_FITTING)] = None,
    cluster: Annotated[str | None, Parameter(group=_FITTING)] = None,
    fixed: Annotated[options.Fixed, Parameter(group=_FITTING)] = (),
    l2: Annotated[float, Parameter(name="--l2", group=_FITTING)] = 0.0,
    solver: Annotated[Literal["newton", "gradient"], Parameter(group=_FITTING)] = "newton",
    step_size: Annotated[float | None, Parameter(group=_FITTING)] = None,
    max_iterations: Annotated[int | None, Parameter(group=_FITTING)] = None,
    checkpoint: Annotated[options.Checkpoint, Parameter(group=_FITTING)] = None,
    json: options.Json = False,
    out: options.Out = None,
) -> None:
    """Find the reward behind a log of decisions.

    Args:
        steps: The log: state, action, and perhaps episode, step, next_state.
        features: A table of state, perhaps action, then a column for each feature.
        transitions: A table of state, action, next_state, probability. By default they are
            counted from the log.
        start: A table of state, probability. Needed to match unordered draws.
        partial_transitions: When counting, a transitions table for the pairs that the log lacks.
        unavailable: When counting, a table of the state, action pairs that are not on offer.
        unseen_unavailable: When counting, take the pairs that the log lacks to be unavailable.
            Refused where absences by chance could move the weights.
        use: The features to use, as a,b,log(c). By default, all of them.
        fill_zero: Read missing and blank features as zero.
        first_step: With a horizon, the step that means time 0.
        unordered: The rows are independent draws.
        episodes: Whether each episode "ended" with its last row, or was "cut" and went on unseen.
        frequency_weights: The column that says how many identical rows each one stands for.
        sampling_weights: The column of inverse probabilities of being in the sample.
        group: A column of the log to keep in the saved fit, to compare groups. May be repeated.
        estimator: By default the likelihood, wherever the data allow it.
        cluster: The column by which robust errors are clustered. By default, the episode.
        l2: Subtract half this times the squared weights.
        solver: "gradient" takes plain steps on the matching objective, and mixes their policies.
        step_size: For the gradient solver. By default it finds a safe one.
        max_iterations: The most steps to take.
    """
    display.check_out(out, steps, features, transitions, start, partial_transitions, unavailable)
    from ulterior.io.steps.fitting import fit_tables

    result = fit_tables(
        steps,
        features=features,
        transitions=transitions,
        discount=discount,
        horizon=horizon,
        terminal=terminal,
        start=start,
        partial=partial_transitions,
        unavailable=unavailable,
        unseen_unavailable=unseen_unavailable,
        use=use,
        fill_zero=fill_zero,
        columns=options.renamed(columns),
        first_step=first_step,
        unordered=unordered,
        episodes=episodes,
        frequency_weights=frequency_weights,
        sampling_weights=sampling_weights,
        groups=group,
        estimator=estimator,
        errors=errors,
        cluster=cluster,
        fixed=options.numeric_assignments("--fix", fixed),
        l2=l2,
        solver=solver,
        step_size=step_size,
        max_iterations=max_iterations,
        checkpoint=checkpoint,
    )
    display.deliver(result, json, out)
