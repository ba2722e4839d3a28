"""The result of MaxEnt IRL."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.text import counted, number
from ulterior.core.types import Floats
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent.counted_moves import CountedMoves, has_counted_moves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import Estimator
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy


class TransitionTest(NamedTuple):
    """How far the counts' log-likelihood fell to suit the choices. The p-value errs high."""

    fall: float
    degrees_of_freedom: int
    p_value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MaxEntFit(Fit):
    """Fitted weights, with the model and the data that they belong to.

    Attributes:
        mdp: The MDP with the fitted rewards; and if they were counted, the fitted transitions.
        policy: Its soft-optimal policy; or from the gradient solver, the mixture of the iterates.
        reproduces_expert: Whether the weights ran off while making every observed action the best.
        iterates: From the gradient solver, the weights at each of its steps.
        step_format: How the table of steps was read, if there was one.
    """

    mdp: MDP
    features: Features
    demonstrations: Demonstrations | Occupancy
    policy: TabularPolicy
    estimator: Estimator
    cluster: str | None = None
    reproduces_expert: bool = False
    iterates: Floats | None = None
    step_format: Saveable | None = None

    @property
    def rewards(self) -> Floats:
        """The fitted reward of each (state, action), with −inf for unavailable actions."""
        return self.mdp.rewards

    def refit(
        self,
        demonstrations: Demonstrations | Occupancy | None = None,
        *,
        mdp: MDP | None = None,
        features: Any = None,
        **options: Any,
    ) -> "MaxEntFit":
        """Fit again with other data, dynamics, features or options of `maxent_irl`."""
        from ulterior.imitate.maxent.irl import maxent_irl

        same: dict[str, Any] = {"estimator": self.estimator}
        if "errors" not in options:
            same |= {"errors": self.errors, "cluster": self.cluster}
        if features is None:
            # Weights that ran off would be a start with no curvature left to steer by.
            initial = None if self.unbounded else self.weights
            same |= {"fixed": self.fixed, "l2": self.l2, "initial": initial}
        fit = maxent_irl(
            mdp or self.mdp,
            self.features if features is None else features,
            demonstrations or self.demonstrations,
            **same | options,
        )
        return replace(fit, step_format=self.step_format)

    @property
    def sampled(self) -> bool:
        """Whether the demonstrations have sampling weights."""
        return getattr(self.demonstrations, "weight_kind", None) == "sampling"

    @cached_property
    def transition_test(self) -> TransitionTest | None:
        """Whether the choices agree with the counted transitions, if those were fitted too."""
        if self.nuisance is None or self.sampled or not self.converged:
            return None
        from scipy.special import chdtrc

        moves, seen = CountedMoves(self.mdp), Decisions.of(self.mdp, self.demonstrations).tallied
        offered = np.diff(self.mdp.pairs.offsets)[
            np.unique(seen.cells(seen.keys)) % self.mdp.n_states
        ]
        # The fall is part of the gap to a model with free choices, and of that to free moves.
        freedom = max(min(moves.n_free, int(np.sum(offered - 1)) - self.n_parameters), 1)
        fall = moves.fall(self.nuisance)
        return TransitionTest(fall, freedom, float(chdtrc(freedom, 2 * fall)))

    @property
    def _took_counts_as_exact(self) -> bool:
        """True only of a fit from a file, since `maxent_irl` would have fitted them."""
        return self.converged and self.nuisance is None and has_counted_moves(self.mdp)

    def fault(self) -> str | None:
        if self._took_counts_as_exact:
            return "it takes its counted transitions as exact, which a new fit would not"
        return super().fault()

    def likelihood_fault(self) -> str | None:
        if self.estimator != "likelihood":
            return "it matches feature counts, and does not maximise the likelihood"
        if isinstance(self.demonstrations, Occupancy):
            return "an exact occupancy is no sample"
        if self.sampled:
            return "it has sampling weights"
        return super().likelihood_fault()

    def title(self) -> str:
        by = "maximum likelihood" if self.estimator == "likelihood" else "matching feature counts"
        return f"Maximum Entropy inverse RL, by {by}"

    def facts(self) -> dict[str, str]:
        mdp, shown = self.mdp, self.demonstrations
        model = [counted(mdp.n_states, "state"), counted(mdp.n_actions, "action")]
        model += [f"discount {number(mdp.discount, 10)}"]
        model += [f"horizon {mdp.horizon:,}" if mdp.horizon else "no horizon"]
        data = "an exact occupancy"
        if isinstance(shown, Demonstrations):
            data = counted(round(self.n_observations), "decision")
            data += (
                f" in {counted(shown.n_episodes, 'episode')}" if shown.ordered else ", unordered"
            )
            data += f", with {shown.weight_kind} weights" * (shown.weight_kind is not None)
        facts = {"Model": ", ".join(model), "Data": data}
        if mdp.counts is not None and (counts := mdp.counts[mdp.counts > 0]).size:
            facts["Transitions"] = (
                f"counted from the log, with a median of {np.median(counts):,.0f} steps a pair"
            )
        if test := self.transition_test:
            facts["Fitted to the choices"] = (
                f"the counts' log-likelihood falls by {number(test.fall, 3)} "
                f"(p = {number(test.p_value, 2)})"
            )
        return facts | super().facts()

    def caveats(self) -> list[str]:
        said = super().caveats()
        if self.reproduces_expert:
            said.insert(
                0,
                "The expert looks deterministic. The fitted policy reproduces every observed "
                "decision, and many other weights would too, so read only the policy as a finding.",
            )
        if self.iterates is not None:
            said.append(
                "These are the gradient solver's last weights, and the policy is the mixture of "
                "all its iterates. It does not look for unidentified or unbounded weights."
            )
        sampled = self.sampled
        if self.errors in ("hessian", "outer-product") and (
            sampled or self.estimator == "matching"
        ):
            cause = "sampling weights" if sampled else "matching, unless moves are deterministic"
            said.append(f"These errors are not valid with {cause}; robust ones are.")
        if self._took_counts_as_exact:
            said.append(f"These weights are too small, and so are their errors: {self.fault()}.")
        if (test := self.transition_test) and test.p_value < 0.05:
            said.append(
                "The transitions had to move further from their counts than chance explains (p < "
                f"{number(max(test.p_value, 0.001), 2)}). The reward lacks a feature, or the "
                "discount is wrong, or the decider expects other moves than those that happen."
            )
        return [*said, *self.mdp.notes]

    def as_json(self) -> dict[str, Any]:
        timing = {"discount": self.mdp.discount, "horizon": self.mdp.horizon}
        test = {"transition_test": found._asdict()} if (found := self.transition_test) else {}
        return super().as_json() | {"estimator": self.estimator} | timing | test
