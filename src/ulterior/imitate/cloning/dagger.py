"""DAgger, or dataset aggregation: the expert labels the states that the learner visits."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core import progress
from ulterior.core.archive.file import load, revision_at
from ulterior.core.checks import check_count
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.files import FilePath, locked
from ulterior.core.frames import BY_POSITION, is_frame, is_pandas
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Ints, Seed
from ulterior.imitate.cloning.behaviour import (
    EstimatorPolicy,
    Learner,
    allowing,
    error_of,
    fitted,
    untrained,
)
from ulterior.imitate.cloning.examples import Examples
from ulterior.learn.episodes import Episodes
from ulterior.learn.rollouts import collect_episodes, seed_number
from ulterior.learn.simulator import Environment, Recipe, Simulator, simulating
from ulterior.model.policies.adapters import PolicyLike, actions_of
from ulterior.model.policies.distributions import Categorical, distribution_for_space
from ulterior.model.policies.encoding import Encoder, SavesBatches, as_column
from ulterior.model.policies.masks import Masks, joined_masks, masks_at
from ulterior.model.policies.parametric import HIDDEN

_FEWEST_EPISODES = 2


def dagger(
    env: Environment,
    expert: PolicyLike,
    labels: int = 2000,
    *,
    rounds: int = 8,
    demonstrations: Any = None,
    policy: Any = "auto",
    hidden: Sequence[int] = HIDDEN,
    batched: bool = False,
    greedy: bool = False,
    checkpoint: FilePath | None = None,
    seed: Seed = None,
    ray: RayAddress = None,
) -> "Aggregation":
    """Imitate an expert who can be asked what to do in any state.

    Round t runs the learner π_t, and asks the expert for a* = π*(s) in states s that it visited.
    Those labels join the data, D ← D + D_t, and π_{t+1} is cloned from all of D. So it learns to
    recover from its own mistakes, as a clone does not (Ross, Gordon and Bagnell, 2011).

    Args:
        env: A Gymnasium id, an environment, a vector environment, or a function that makes one.
        expert: A policy, a Stable-Baselines3 model, or a function from an observation to an action.
        labels: How many times the expert is asked, over all the `rounds`.
        demonstrations: Decisions to start from: (observations, actions), or whatever
            `behavior_cloning` takes alone. With none, the first round acts at random.
        policy, hidden: A family, as for `make_policy`, or a scikit-learn estimator.
        batched: The function takes an array of observations, and returns an action for each.
        greedy: Ask an expert policy for its most probable action, and not for a draw.
        checkpoint: A file that keeps every label, even if the expert fails or on Ctrl-C. If it
            exists, the run goes on from there until it holds `labels`.
        ray: The address of a Ray cluster, whose cores then share the learner's episodes.
    """
    labels, rounds = check_count("labels", labels), check_count("rounds", rounds)
    with simulating(env, ray) as simulator:
        session = DAgger(
            simulator,
            checkpoint=checkpoint,
            demonstrations=demonstrations,
            policy=policy,
            hidden=hidden,
            seed=seed,
        )
        while (done := session.result.n_labels) < labels:
            progress.report("DAgger", counted(done, "label"), done / labels)
            states = session.ask(min(math.ceil(labels / rounds), labels - done))  # s ~ d^π_t
            rngs = itertools.repeat(np.random.default_rng([session.result.seed, 2, done]))
            times, answers = session.steps.tolist(), []
            masks = _as_given(session, simulator)
            try:
                for action in actions_of(
                    expert, states, rngs, times, greedy=greedy, batched=batched, masks=masks
                ):
                    answers.append(action)  # a* = π*(s)
            finally:
                session.tell(answers)  # D ← D + D_t, and π_{t+1} = SL(D)
    return session.result


def _as_given(session: "DAgger", simulator: Simulator) -> Masks | None:
    """Return the waiting states' masks as the environment's own flags, which any expert can use."""
    choices, layout = session.policy.distribution, simulator.mask_layout
    if (masks := session.masks) is None or layout is None or not isinstance(choices, Categorical):
        return None
    return layout.from_allowed(masks, choices.actions)


@dataclass(frozen=True, eq=False, repr=False)
class Round(SavesBatches):
    """Some states that the learner visited, and the expert's actions for the first of them.

    Attributes:
        steps: Each state's time within its episode.
        mean_return: That of the learner's episodes in this round.
        error: The learner's error on these states before it learned from them, as in `Cloning`.
        masks: The actions that each state allowed, as in `Episodes`.
    """

    observations: NDArray[Any]
    steps: Ints
    actions: NDArray[Any]
    mean_return: float
    error: float = math.nan
    masks: Bools | None = None

    @property
    def n_waiting(self) -> int:
        return len(self.observations) - len(self.actions)


@dataclass(frozen=True, eq=False, repr=False)
class Aggregation(Exportable):
    """DAgger's policy, with every label that it was given.

    Attributes:
        policy: Fitted to the demonstrations and the first `n_learned` rounds. It is None in the
            file of a session whose learner is a scikit-learn estimator.
        recipe: How to make the environment again, if it was given by its id.
    """

    policy: Learner
    demonstrations: Examples | None
    seed: int
    recipe: Recipe | None
    rounds: tuple[Round, ...] = ()
    n_learned: int = 0

    @property
    def n_labels(self) -> int:
        """How many actions the expert was asked for and gave."""
        return sum(len(round_.actions) for round_ in self.rounds)

    @property
    def n_waiting(self) -> int:
        """How many states of the last round have no label yet."""
        return self.rounds[-1].n_waiting if self.rounds else 0

    @property
    def examples(self) -> Examples:
        """The labelled states of every round, without the demonstrations."""
        rounds = [round_ for round_ in self.rounds if len(round_.actions)]
        seen = [round_.observations[: len(round_.actions)] for round_ in rounds]
        taken = [round_.actions for round_ in rounds]
        return Examples.of(*(np.concatenate(part) if rounds else [] for part in (seen, taken)))

    def caught_up(self) -> Self:
        """Return the record once the policy has learned from a last round that is complete."""
        if self.n_waiting or self.n_learned == len(self.rounds):
            return self
        *earlier, last = self.rounds
        if len(last.actions):
            distribution = self.policy.distribution
            guesses = self.policy.draw(last.observations, None, last.masks)
            error = error_of(distribution, guesses, distribution.to_draws(last.actions))
            last = replace(last, error=error)
        record = replace(self, rounds=(*earlier, last), n_learned=len(self.rounds))
        return record.refitted([last])

    def refitted(self, unseen: list[Round] | None = None) -> Self:
        """Return the record with its policy fitted to all that it is due to have learned.

        Args:
            unseen: The rounds that the policy's units do not yet reflect. By default, everything.
        """
        parts = [self.demonstrations, *self.rounds[: self.n_learned]]
        labelled = [part for part in parts if part is not None and len(part.actions)]
        if not labelled:
            return self
        policy = self.policy
        for part in labelled:
            if unseen is None or part in unseen:
                policy = policy.having_seen(part.observations)
        inputs = np.concatenate([policy.inputs(part.observations) for part in labelled])
        draws = np.concatenate([policy.distribution.to_draws(part.actions) for part in labelled])
        each = [part.masks if isinstance(part, Round) else None for part in labelled]
        masks = allowing(joined_masks(each, [len(part.actions) for part in labelled]), draws)
        return replace(self, policy=fitted(policy, inputs, draws, masks))

    def table(self) -> Columns:
        return {
            "round": np.arange(1, len(self.rounds) + 1),
            "labels": [len(round_.actions) for round_ in self.rounds],
            "mean_return": [round_.mean_return for round_ in self.rounds],
            "error": [round_.error for round_ in self.rounds],
        }

    def title(self) -> str:
        return "DAgger"

    def finding(self) -> str:
        said = f"The policy has learned from {counted(self.n_labels, 'label')}"
        if self.demonstrations:
            said += f", after {counted(len(self.demonstrations), 'demonstrated decision')}"
        if len(self.rounds) > 1:
            first, last = (number(self.rounds[at].mean_return, 4) for at in (0, -1))
            said += f". Its mean return went from {first} to {last} in {len(self.rounds):,} rounds"
        return f"{said}."

    def caveats(self) -> list[str]:
        return ["Each row describes the policy before it learned from that round."]

    def __repr__(self) -> str:
        sizes = counted(len(self.rounds), "round"), counted(self.n_labels, "label")
        return f"Aggregation({', '.join(sizes)})"


class DAgger:
    """DAgger as ask and tell, for an expert who cannot be called, such as a person.

    `ask` runs the current policy and returns some of the states that it met. `tell` takes the
    expert's actions, and when every state has one, the policy is fitted to all labels so far.

    Args:
        env: As for `dagger`. It may be left out if `checkpoint` exists and names it by its id.
        checkpoint: A file that every call brings up to date before it returns. If it exists, the
            session goes on from there, and the remaining arguments are those that it began with.
            Only a scikit-learn estimator must be given again, since a file holds no code.
        demonstrations, policy, hidden, seed: As for `dagger`.

    Example:
        >>> session = DAgger("CartPole-v1", policy="linear", seed=0)
        >>> session.tell([int(angle + spin > 0) for _, _, angle, spin in session.ask(20)])
        >>> session.result.n_labels
        20
    """

    def __init__(
        self,
        env: Environment | None = None,
        *,
        checkpoint: FilePath | None = None,
        demonstrations: Any = None,
        policy: Any = "auto",
        hidden: Sequence[int] = HIDDEN,
        seed: Seed = None,
    ) -> None:
        self._path = None if checkpoint is None else Path(checkpoint).absolute()
        self._revision = revision_at(self._path) if self._path else None
        saved = load(self._path) if self._path and self._revision is not None else None
        if not isinstance(saved, Aggregation | None):
            raise InputError(
                f"{self._path} holds something other than DAgger's labels. Choose another name."
            )
        if env is None and not (saved and saved.recipe):
            raise InputError("Give the environment: there is no checkpoint that names it.")
        self._env: Any = saved.recipe if env is None and saved else env
        with simulating(self._env) as simulator:
            if saved is None:
                self._keep(_begun(simulator, demonstrations, policy, hidden, seed_number(seed)))
            else:
                self.result = _continued(saved, simulator, policy, hidden)

    @property
    def policy(self) -> Learner:
        """The policy that has learned from every completed round."""
        return self.result.policy

    @property
    def steps(self) -> Ints:
        """The time, within its episode, of each state that is waiting for a label."""
        if not self.result.rounds:
            return np.zeros(0, np.int64)
        return self.result.rounds[-1].steps[len(self.result.rounds[-1].actions) :].copy()

    @property
    def masks(self) -> Bools | None:
        """The actions that each waiting state allows, if the environment says."""
        if not self.result.rounds or (last := self.result.rounds[-1]).masks is None:
            return None
        return last.masks[len(last.actions) :].copy()

    def ask(self, count: int = 100) -> NDArray[Any]:
        """Return the observations that wait for a label; if none does, `count` new ones."""
        count, record = check_count("count", count), self.result.caught_up()
        if not record.n_waiting:
            with simulating(self._env) as simulator:
                visited = _visit(simulator, record, count)
            self._keep(replace(record, rounds=(*record.rounds, visited)))
        last = self.result.rounds[-1]
        return last.observations[len(last.actions) :].copy()

    def tell(self, actions: Any) -> None:
        """Take an action for each of the first waiting observations. None passes one over."""
        record, actions = self.result, _as_asked(actions)
        if not hasattr(actions, "__len__") or isinstance(actions, str):
            raise InputError(f"Give a list with an action for each observation: [{actions!r}].")
        if len(actions) > record.n_waiting:
            raise InputError(
                f"There are {counted(len(actions), 'action')} for "
                f"{counted(record.n_waiting, 'waiting observation')}. Call ask to see which."
            )
        if len(actions):
            last = _labelled(record.rounds[-1], actions, record.policy)
            # The labels reach the file first, in case the fit never ends.
            self._keep(replace(record, rounds=(*record.rounds[:-1], last)))
            if not last.n_waiting:
                self._keep(self.result.caught_up())

    def _keep(self, record: Aggregation) -> None:
        if self._path:
            policy: Any = None if isinstance(record.policy, EstimatorPolicy) else record.policy
            with locked(self._path):
                if revision_at(self._path) != self._revision:
                    raise InputError(
                        f"{self._path} has been changed by another session. Open it again."
                    )
                replace(record, policy=policy).save(self._path)
                self._revision = revision_at(self._path)
        self.result = record


def _learner(simulator: Simulator, choice: Any, hidden: Sequence[int], seed: int) -> Learner:
    encoder = Encoder.for_space(simulator.observation_space)
    distribution = distribution_for_space(simulator.action_space)
    return untrained(choice, encoder, distribution, hidden, np.random.default_rng([seed, 0]))


def _begun(
    simulator: Simulator, demonstrations: Any, choice: Any, hidden: Sequence[int], seed: int
) -> Aggregation:
    earlier = None
    if demonstrations is not None:
        arguments = demonstrations if isinstance(demonstrations, tuple) else (demonstrations,)
        earlier = Examples.of(*arguments).as_plain_rows()
    learner = _learner(simulator, choice, hidden, seed)
    return Aggregation(learner, earlier, seed, simulator.recipe).refitted()


def _continued(
    saved: Aggregation, simulator: Simulator, choice: Any, hidden: Sequence[int]
) -> Aggregation:
    if saved.recipe and simulator.recipe:
        saved.recipe.require_same(simulator.recipe)
    if saved.policy is None:
        if isinstance(choice, str):
            raise InputError("This session learns by a scikit-learn estimator: give it as policy=.")
        saved = replace(saved, policy=_learner(simulator, choice, hidden, saved.seed)).refitted()
    return saved.caught_up()


def _visit(simulator: Simulator, record: Aggregation, count: int) -> Round:
    """Return a round of `count` states, drawn evenly from whole episodes of the policy."""
    rng = np.random.default_rng([record.seed, 1, len(record.rounds)])
    parts: list[Episodes] = []
    n_steps, n_episodes = 0, _FEWEST_EPISODES
    while n_steps < count:
        parts.append(collect_episodes(simulator, record.policy, n_episodes, seed=rng))
        n_steps += len(parts[-1].rewards)
        n_episodes = math.ceil((count - n_steps) * sum(map(len, parts)) / n_steps)
    episodes = Episodes.joined(parts)
    rows = np.sort(rng.choice(n_steps, count, replace=False))
    no_actions, mean_return = episodes.actions[:0], float(episodes.returns.mean())
    seen, times = episodes.observations[rows], episodes.times[rows]
    return Round(seen, times, no_actions, mean_return, masks=masks_at(episodes.masks, rows))


def _as_asked(actions: Any) -> Any:
    """Return a Series or a frame as rows in the order of its index, with None for a blank one."""
    if not is_pandas(actions):
        return np.asarray(actions) if is_frame(actions) else actions
    actions = actions.sort_index()
    if actions.index.dtype.kind not in "iu" or (np.diff(actions.index) != 1).any():
        raise InputError(
            "The actions' index must number the waiting observations with no gaps. Leave an "
            f"action blank to pass its observation over. {BY_POSITION}"
        )
    blank = actions.isna().all(axis=1) if is_frame(actions) else actions.isna()
    return [None if gap else row for row, gap in zip(actions.to_numpy(), blank, strict=True)]


def _labelled(round_: Round, actions: Any, policy: Learner) -> Round:
    """Return the round with these further actions, checked, and without the states passed over."""
    passed = [len(round_.actions) + at for at, action in enumerate(actions) if action is None]
    taken = round_.actions
    if len(passed) < len(actions):
        given = as_column("actions", [action for action in actions if action is not None])
        draws: Any = policy.distribution.to_draws(given)
        taken = np.concatenate([taken, policy.distribution.to_actions(draws)])
    kept = np.delete(np.arange(len(round_.steps)), passed)
    seen, times, masks = round_.observations[kept], round_.steps[kept], masks_at(round_.masks, kept)
    return replace(round_, observations=seen, steps=times, actions=taken, masks=masks)
