"""Whether episodes end, which decides whether an undiscounted total is finite."""

import numpy as np
from scipy import sparse

from ulterior.core.arrays import reachable, segment_of
from ulterior.core.errors import UnboundedError
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.mdp import MDP
from ulterior.plan.hard.problem import Problem, from_mdp
from ulterior.plan.linear import chain_of


def pairs_toward_end(mdp: MDP) -> Ints:
    """Return for each state a pair that heads for the end of the episode, or −1 if none can."""
    return heading_for_end(from_mdp(mdp), mdp.ending)


def heading_for_end(problem: Problem, ending: Floats) -> Ints:
    """Like `pairs_toward_end`, given each pair's chance of `ending`.

    Taking these pairs ends the episode surely if every state has one. Likely moves are preferred,
    since a policy that merely *can* end may need exponentially long to do so.
    """
    matrix, owners = problem.matrix(), problem.owners()
    distances = _tries_to_end(matrix, owners, ending)
    row = segment_of(matrix.indptr)
    nears = ending > 0
    nears[row[distances[matrix.indices] < distances[owners][row]]] = True
    beyond = 2 * distances.max(where=np.isfinite(distances), initial=1)
    expected = matrix @ np.minimum(distances, beyond)
    chosen = problem.best_pairs(np.where(nears, -expected, -np.inf))
    return np.where(nears[chosen], chosen, -1)


def _tries_to_end(matrix: Sparse, owners: Ints, ending: Floats) -> Floats:
    """Return each state's distance to the end, where a move of probability p has length 1 / p."""
    end = matrix.shape[1]
    arrivals, enders = matrix.T.tocsr(), np.flatnonzero(ending)
    # The nodes are the states and then the end. Edges run backward in time.
    tries = 1 / np.maximum(np.append(arrivals.data, ending[enders]), 1e-9)
    heads = owners[np.append(arrivals.indices, enders)]
    starts = np.append(arrivals.indptr, len(heads)).astype(np.int32)
    graph = sparse.csr_array((tries, heads, starts), shape=(end + 1, end + 1))
    return np.asarray(sparse.csgraph.dijkstra(graph, indices=end)[:end])


def recurrent_states(mdp: MDP, probabilities: Floats) -> Bools:
    """Return the states that, once entered, the policy revisits for ever."""
    chain = chain_of(mdp, probabilities).tocoo()
    chain.eliminate_zeros()
    n_classes, classes = sparse.csgraph.connected_components(chain, connection="strong")
    leaks = np.zeros(n_classes, np.bool_)
    leaks[classes[chain.row[classes[chain.row] != classes[chain.col]]]] = True
    leaks[classes[mdp.pairs.states[probabilities * mdp.ending > 0]]] = True
    return np.asarray(~leaks[classes])


def can_finish(mdp: MDP) -> Bools:
    """Return the states from which some way leads to the end of the episode."""
    if mdp.horizon is not None or not mdp.can_end:
        return np.full(mdp.n_states, mdp.horizon is not None)
    backward = chain_of(mdp, np.ones(len(mdp.pairs))).T.tocsr()
    return reachable(backward, mdp.pairs.states[mdp.ending > 0])


def require_ending(mdp: MDP, probabilities: Floats, start: Floats) -> Floats:
    """Raise unless episodes from `start` surely end; return the policy on the states they visit."""
    reached = reachable(chain_of(mdp, probabilities) > 0, np.flatnonzero(start))
    if (endless := reached & recurrent_states(mdp, probabilities)).any():
        raise UnboundedError(
            f"Episodes need not end: the policy can return to state "
            f"{mdp.states[endless.argmax()]!r} for ever. Give steps= or a horizon."
        )
    return np.asarray(probabilities * reached[mdp.pairs.states])
