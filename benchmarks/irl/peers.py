"""Runs a peer on the data of one of our fits."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, peer_python, run_process, seconds

PEERS = {
    "econirl": ("3.12", ["econirl==0.1.1"]),
    "imitation": ("3.11", ["torch==2.13.0"], ["imitation==1.0.1"]),
}


def against_peer(label, ours, found, function, runs, target):
    """Run a peer on what `found` was fitted to, and compare the times and the answers."""
    mdp, shown, name = found.mdp, found.demonstrations, function.partition("_")[0]
    features = found.features.matrix
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(
            file.name,
            transitions=mdp.pair_transitions.toarray().reshape(mdp.n_states, mdp.n_actions, -1),
            features=features.reshape(mdp.n_states, mdp.n_actions, -1)
            if found.features.by_pair
            else features,
            horizon=mdp.horizon or 0,
            episode=shown.episode_of,
            state=shown.states,
            action=shown.actions,
            ahead=shown.next_states,
        )
        python, script = peer_python(name, *PEERS[name]), Path(__file__).with_name("peer.py")
        theirs = run_process([python, script, function, file.name, runs]).json
    compare(label, ours, name, theirs["warm"], target)
    distance = np.abs((theirs["weights"] - found.weights) / found.std_errors).max()
    print(
        f"  its first run: {seconds(theirs['first'])}; its weights: {distance:.2g} errors from ours"
    )
    assert distance < 1
