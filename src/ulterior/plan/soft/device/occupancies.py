"""The occupancy of any policy, on the GPU."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ulterior.core.types import Floats
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.equations import Array
from ulterior.plan.soft.device import programs
from ulterior.plan.soft.device.chains import DeviceChain
from ulterior.plan.soft.device.finite import segments_of
from ulterior.plan.soft.device.layout import Layout, fetch, put
from ulterior.plan.soft.device.runtime import on_gpu
from ulterior.plan.soft_values import SoftPolicy


@on_gpu()
def state_visits(mdp: MDP, probabilities: Floats, start: Floats) -> Floats:
    """Return each state's discounted visits, with no horizon."""
    masses = DeviceChain(Layout(mdp)).solve(put(probabilities), put(start), transposed=True)
    return np.asarray(np.maximum(fetch(masses), 0))


@on_gpu()
def pair_visits(
    mdp: MDP, policy: TabularPolicy, start: Floats, length: int, discount: float, by_step: bool
) -> Floats:
    """Return γ^h P_h of each pair over `length` steps: at each, or their sum."""
    given = start, discount, by_step
    if not isinstance(policy, SoftPolicy):
        return _pushed(Layout(mdp), _tabulated(mdp, policy, length), *given)
    sweeps: Any
    with policy.solved("gpu") as sweeps:
        is_same = sweeps.mdp.pair_transitions is mdp.pair_transitions
        layout = sweeps.layout if is_same and sweeps.mdp.layers is mdp.layers else Layout(mdp)
        return _pushed(layout, sweeps.policies(length), *given)


def _tabulated(mdp: MDP, policy: TabularPolicy, length: int) -> Iterator[tuple[range, Array]]:
    """Yield short segments, each with its policies, or with the one that serves every step."""
    segments = segments_of(mdp, length, room=0)
    always = None if policy.horizon else put([policy.pair_probabilities()])
    for steps in segments:
        yield steps, put([*map(policy.pair_probabilities, steps)]) if always is None else always


def _pushed(
    layout: Layout,
    segments: Iterable[tuple[range, Array]],
    start: Floats,
    discount: float,
    by_step: bool,
) -> Floats:
    arrived, found = put(start), list[Any]()
    for steps, policies in segments:
        model, count = layout.forward._replace(discount=put(discount)), len(steps)
        policies = policies[:count] if len(policies) > count else policies
        first, no_sources = np.int32(steps.start), jnp.zeros((count, len(start)))
        arrived, masses = programs.forward(model, policies, no_sources, arrived, first)
        flows = programs.flows(model.menus, policies, masses, True, by_step)
        found = [*found, fetch(flows)] if by_step else [sum(found, flows).block_until_ready()]
        del policies, masses, flows  # The next segment needs their room.
    return np.concatenate(found) if by_step else np.asarray(fetch(found[0])[0])
