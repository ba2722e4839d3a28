"""The settings of a policy-gradient method, checked once."""

from dataclasses import dataclass

from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_choice, check_count, check_positive, check_share
from ulterior.core.errors import InputError

ALGORITHMS = ("npg", "actor-critic", "reinforce")
_RATES = {"tabular": 0.2, "linear": 0.1, "neural": 0.01}


@dataclass(frozen=True)
class Settings(Saveable):
    """How `train` learns.

    Attributes:
        discount: That of the return which is maximised. Reported returns are undiscounted.
        trace: The critic's λ, from 0 (trust the critic) to 1 (trust the sampled rewards).
        kl_radius: For NPG, the most that a step may change the policy, as a mean KL divergence.
        learning_rate: Adam's, for the other methods. By default one that suits the family.
        batch_steps: About how many steps each update learns from, in at least 4 whole episodes.
            By default 1,000 at first, and later 10 times the root of the steps so far.
        reward_to_go: For REINFORCE, credit an action with later rewards, not the whole return.
    """

    algorithm: str = "npg"
    discount: float = 0.99
    trace: float = 0.9
    kl_radius: float = 0.05
    learning_rate: float | None = None
    batch_steps: int | None = None
    reward_to_go: bool = True

    def __post_init__(self) -> None:
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        for name in ("discount", "trace"):
            check_share(name, getattr(self, name), ends=True)
        check_positive("kl_radius", self.kl_radius)
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
            if self.algorithm == "npg":
                raise InputError("NPG has no learning rate: kl_radius sets the size of its steps.")
        if self.batch_steps is not None:
            check_count("batch_steps", self.batch_steps)
        if not self.reward_to_go and self.algorithm != "reinforce":
            raise InputError("Only REINFORCE can credit actions with the whole return.")

    @property
    def estimator(self) -> str:
        """The estimator of `sampled_gradient` that the algorithm uses."""
        if self.algorithm == "reinforce":
            return "reward-to-go" if self.reward_to_go else "whole-return"
        return "advantage"

    def rate_for(self, family: str) -> float:
        return self.learning_rate or _RATES[family]
