"""MaxEnt IRL on a GPU: `python -m benchmarks.gpu`, or with the names of some cases.

It is sized for a card of 80 GB, in a machine with 64 GB. With `--rehearse`, JAX's CPU build stands
in for the card on small grids, which shows that the suite runs and says nothing of a GPU.
"""

import sys
import time
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

import ulterior as ul
from benchmarks.gpu.plain import plain_fit
from benchmarks.harness import best_time, compare, run_cases, seconds
from benchmarks.irl.workloads import Workload, grid
from ulterior.core.threads import thread_count
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.on_device import weight_objective
from ulterior.plan.soft.device import runtime

# The sides of the grids, and the horizon.
MILLION, LARGEST, LADDER, HORIZON = 1000, 4473, (16, 32, 64, 128, 256, 512), 200
if REHEARSING := "--rehearse" in sys.argv:
    sys.argv.remove("--rehearse")
    runtime.PLATFORM, MILLION, LARGEST, LADDER, HORIZON = "cpu", 40, 60, (8, 16), 40

_compiling = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, taken, **_: _compiling.append(taken * ("/compile/" in event))
)


def simulated(n, episodes=500):
    """Return the IRL suite's workload. Its expert is solved on the GPU, and read where it goes."""
    rng, transitions, horizon = np.random.default_rng(0), grid(n), min(2 * n, HORIZON)
    features = rng.normal(size=(n * n, 8))
    weights = rng.normal(size=8) * 0.5 / np.sqrt(8)
    mdp = ul.MDP(transitions, features @ weights, horizon=horizon)
    policy = ul.soft_value_iteration(mdp, device="gpu").policy
    successors, chances = (each.reshape(-1, 4) for each in (transitions.indices, transitions.data))

    def drawn(shares):
        return (shares.cumsum(axis=1)[:, :-1] < rng.random((episodes, 1))).sum(axis=1)

    states, actions = [rng.integers(n * n, size=episodes)], []
    for step in range(horizon):
        pairs = (4 * states[-1][:, None] + np.arange(4)).ravel()
        actions.append(drawn(policy.probabilities_of(0 * pairs + step, pairs).reshape(-1, 4)))
        taken = 4 * states[-1] + actions[-1]
        states.append(successors[taken, drawn(chances[taken])])
    return Workload(
        transitions, horizon, features, weights, np.array(states).T, np.array(actions).T
    )


kept = cache(simulated)


def fitted(work, device="gpu", **timing):
    """The whole job, from arrays in the host's memory to weights with errors."""
    mdp = ul.MDP(work.transitions, **timing or {"horizon": work.horizon})
    shown = ul.Demonstrations(work.states, work.actions)
    return ul.maxent_irl(mdp, work.features, shown, device=device)


class First(NamedTuple):
    seconds: float
    compiling: float
    result: Any


def first_time(job):
    """Time a job with nothing compiled, as in a new process."""
    jax.clear_caches()
    _compiling.clear()
    taken, result = best_time(job, 1, warm=False)
    return First(taken, sum(_compiling), result)


def verdict(value, target):
    return "a rehearsal" if REHEARSING else "met" if value <= target else "MISSED"


def distance(fit, other):
    ours, theirs = (np.append(each.weights, each.std_errors) for each in (fit, other))
    return f"weights and errors differ by {np.abs(ours - theirs).max():.1g}"


def million():
    work = kept(MILLION)
    first = first_time(partial(fitted, work))
    started = time.thread_time()
    warm, fit = best_time(partial(fitted, work), 3, warm=False)
    print(
        f"{MILLION**2:,} states: {seconds(warm)} warm (target 3 s: {verdict(warm, 3)}), in "
        f"{fit.iterations} steps; the host's thread was busy for "
        f"{seconds((time.thread_time() - started) / 3)}. The first time, {seconds(first.seconds)}, "
        f"with {seconds(first.compiling)} of compiling"
    )
    with runtime.on_gpu():
        first = first_time(partial(plain_fit, work))
        theirs, (weights, passes, errors) = best_time(partial(plain_fit, work), 2, warm=False)
        bare, _ = best_time(partial(plain_fit, work, errors=False), 2, warm=False)
    compare("  With errors", warm, "plain jax.grad and L-BFGS", theirs, None if REHEARSING else 2)
    gap = np.abs([weights - fit.weights, errors - fit.std_errors]) / fit.std_errors
    print(
        f"  That takes {passes} passes and {seconds(bare)} without its errors, compiles for "
        f"{seconds(first.compiling)}, and agrees to {gap.max():.1g} standard errors"
    )


def one_pass():
    work = kept(MILLION)
    mdp = ul.MDP(work.transitions, horizon=work.horizon)
    decisions = Decisions.of(mdp, ul.Demonstrations(work.states, work.actions))
    objective = weight_objective(decisions, ul.Features.of(work.features, mdp.pairs), "gpu")
    taken, _ = best_time(partial(objective.at, work.weights))
    with runtime.on_gpu():
        array, add = jax.numpy.ones(250 * mdp.n_states), jax.jit(lambda array: array + 1)
        bandwidth = 2 * array.nbytes / best_time(lambda: add(array).block_until_ready())[0]
    # Each way, a step reads P and its indices, writes or reads π, and reads and writes V or the
    # masses. Backward, it also reads a reward for each state.
    step = 2 * (12 * len(mdp.entries) + 8 * len(mdp.pairs) + 16 * mdp.n_states) + 8 * mdp.n_states
    least = work.horizon * step / bandwidth
    print(
        f"One pass: {seconds(taken)}. It must move {work.horizon * step / 1e9:.3g} GB, and a copy "
        f"runs at {bandwidth / 1e9:,.0f} GB/s, which allows {seconds(least)}: {taken / least:.2f}× "
        f"(target 2×: {verdict(taken / least, 2)})"
    )


def crossover():
    pays = {}
    for n in *LADDER, MILLION:
        work, is_small = kept(n), n <= 128
        first = first_time(partial(fitted, work))
        ours, fit = best_time(partial(fitted, work), 3 if is_small else 1, warm=False)
        theirs, other = best_time(partial(fitted, work, "cpu"), 3 if is_small else 1, is_small)
        compare(f"{n * n:,} states, horizon {work.horizon}", ours, "the CPU", theirs)
        print(f"  {seconds(first.seconds)} the first time; {distance(fit, other)}")
        for how, taken in ("warm", ours), ("with compiling", first.seconds):
            pays[how] = (pays.get(how) or f"from {n * n:,} states") if taken < theirs else None
    for how, size in pays.items():
        print(f"Beside {thread_count()} cores, the GPU pays {how}: {size or 'at no size here'}")


def no_horizon():
    work = kept(n := LADDER[-2])
    ours, fit = best_time(partial(fitted, work, discount=0.99), 1)
    theirs, other = best_time(partial(fitted, work, "cpu", discount=0.99), 1)
    compare(f"{n * n:,} states, discount 0.99", ours, "the CPU", theirs)
    print(f"  {distance(fit, other)}")


def largest():
    work = simulated(LARGEST)
    taken, compiling, fit = first_time(partial(fitted, work))
    stats = jax.local_devices(backend=runtime.PLATFORM)[0].memory_stats()
    peak = f" The suite's peak is {stats['peak_bytes_in_use'] / 1e9:.0f} GB." if stats else ""
    print(
        f"{LARGEST**2:,} states: {seconds(taken - compiling)} (target 120 s: "
        f"{verdict(taken - compiling, 120)}) and {seconds(compiling)} of compiling, within "
        f"{np.abs((fit.weights - work.weights) / fit.std_errors).max():.1f} standard errors of "
        f"the truth.{peak}"
    )


try:
    runtime.uses_gpu("gpu")
except ul.InputError as error:
    print(f"Skipped: {error}")
else:
    sys.stdout.reconfigure(line_buffering=True)
    print(f"On {jax.local_devices(backend=runtime.PLATFORM)[0].device_kind}, JAX {jax.__version__}")
    run_cases([million, one_pass, largest, crossover, no_horizon])
