"""Whether episodes end, which decides whether an undiscounted total is finite."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.mdp import MDP
from ulterior.plan.linear import chain_of


def pairs_toward_end(mdp: MDP) -> Ints:
    """Return for each state a pair that heads for the end of the episode, or −1 if none can.

    Taking these pairs ends the episode surely if every state has one. Likely moves are preferred,
    since a policy that merely *can* end may need exponentially long to do so.
    """
    n_states, n_pairs = mdp.n_states, len(mdp.pairs)
    moves, enders = mdp.pair_transitions.tocoo(), np.flatnonzero(mdp.ending)
    # The nodes are the states, then the pairs, then the end. Edges run backward in time.
    end = n_states + n_pairs
    tails = np.concatenate([moves.col, np.full(len(enders), end), n_states + np.arange(n_pairs)])
    heads = np.concatenate([n_states + moves.row, n_states + enders, mdp.pairs.states])
    tries = 1 / np.maximum(np.concatenate([moves.data, mdp.ending[enders], np.ones(n_pairs)]), 1e-9)
    edges = (tails.astype(np.int32), heads.astype(np.int32))
    graph = sparse.csr_array((tries, edges), shape=(end + 1, end + 1))
    reached_by = csgraph.dijkstra(graph, indices=end, return_predecessors=True)[1][:n_states]
    return np.where(reached_by >= 0, reached_by - n_states, -1)


def recurrent_states(mdp: MDP, probabilities: Floats) -> Bools:
    """Return the states that, once entered, the policy revisits for ever."""
    chain = chain_of(mdp, probabilities).tocoo()
    chain.eliminate_zeros()
    n_classes, classes = csgraph.connected_components(chain, connection="strong")
    leaks = np.zeros(n_classes, np.bool_)
    leaks[classes[chain.row[classes[chain.row] != classes[chain.col]]]] = True
    leaks[classes[mdp.pairs.states[probabilities * mdp.ending > 0]]] = True
    return np.asarray(~leaks[classes])


def reachable_states(chain: Sparse, sources: Bools) -> Bools:
    """Return the states to which some path in `chain` (S, S) leads from `sources`."""
    hops = csgraph.dijkstra(chain > 0, indices=np.flatnonzero(sources), min_only=True)
    return np.asarray(np.isfinite(hops))
