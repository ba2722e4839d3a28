"""The result of MaxEnt IRL."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulterior.core.archive import Saveable
from ulterior.core.text import counted, number
from ulterior.core.types import Floats
from ulterior.estimate.results import Fit
from ulterior.imitate.objective import Estimator
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.policy import TabularPolicy


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MaxEntFit(Fit):
    """Fitted weights, with the model and the data that they belong to.

    Attributes:
        mdp: The MDP with the fitted rewards.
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
        from ulterior.imitate.maxent import maxent_irl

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

    def likelihood_fault(self) -> str | None:
        if self.estimator != "likelihood":
            return "it matches feature counts, and does not maximise the likelihood"
        if isinstance(self.demonstrations, Occupancy):
            return "an exact occupancy is no sample"
        if self.demonstrations.weight_kind == "sampling":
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
        return {"Model": ", ".join(model), "Data": data} | super().facts()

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
        sampled = getattr(self.demonstrations, "weight_kind", None) == "sampling"
        if self.errors in ("hessian", "outer-product") and (
            sampled or self.estimator == "matching"
        ):
            cause = "sampling weights" if sampled else "matching, unless moves are deterministic"
            said.append(f"These errors are not valid with {cause}; robust ones are.")
        if self.mdp.counts is not None and (counts := self.mdp.counts[self.mdp.counts > 0]).size:
            said.append(
                f"The transitions of {counted(len(counts), 'pair')} were counted from the log, "
                f"with a median of {np.median(counts):,.0f} steps each and as few as "
                f"{counts.min():,.0f}. The standard errors take them as exact; a bootstrap "
                "does not."
            )
        return [*said, *self.mdp.notes]

    def as_json(self) -> dict[str, Any]:
        timing = {"discount": self.mdp.discount, "horizon": self.mdp.horizon}
        return super().as_json() | {"estimator": self.estimator} | timing
