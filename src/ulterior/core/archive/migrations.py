"""Brings what an older release saved up to today's schemas, as plain data, before it is built."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Fields: TypeAlias = dict[str, Any]
CONTAINERS = list, tuple, dict


@dataclass(eq=False)
class Record:
    """A saved object: its tag, and its fields by public name, in which other objects are records.

    Parts that were one object are one record. Arrays, sparse arrays and containers are themselves.

    Attributes:
        plain: The values, by id, that held no record when they were read. They may be long, so no
            search enters them; a migration that puts a record in one must make a new container.
    """

    tag: str
    fields: Fields
    plain: dict[int, Any] = field(default_factory=dict)


def records_in(value: Any, seen: set[Record]) -> Iterator[Record]:
    """Yield each record within `value` once, after those that it holds."""
    if isinstance(value, CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from records_in(item, seen)
    elif isinstance(value, Record) and value not in seen:
        seen.add(value)
        yield from records_in([v for v in value.fields.values() if id(v) not in value.plain], seen)
        yield value


def migrate(result: Record, version: int) -> None:
    """Change `result`, from a file of format `version`, to today's format."""
    for older in range(version, FORMAT_VERSION):
        for record in list(records_in(result, set())):
            if older == 1:
                record.tag = _tag_for_class(record.tag)
            if migration := MIGRATIONS[older].get(record.tag):
                migration(record.fields)


# From version 1, whose later files have fields that its first ones lack.

_TAGS_UNLIKE_THEIR_CLASSES = {
    "model.Network": "perceptron",
    "routes.Specification": "route_specification",
    "learn.Recipe": "environment",
    "learn.Settings": "training_settings",
    "imitate.Aggregation": "dagger",
    "imitate.Round": "dagger_round",
}


def _tag_for_class(name: str) -> str:
    """Version 1 named classes: "imitate.MaxEntFit" is now "max_ent_fit"."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name.partition(".")[2])
    return _TAGS_UNLIKE_THEIR_CLASSES.get(name, words.lower())


def _count_unseen_pairs(mdp: Fields) -> None:
    mdp["factors"] = None
    if "n_unseen" not in mdp:  # In such a file, a counted MDP lacks only unseen pairs.
        pairs = mdp["pairs"].fields
        offsets, n_actions = pairs["offsets"], pairs["action_labels"].fields["count"]
        lacking = (n_actions - np.diff(offsets))[pairs["actions"][offsets[:-1]] >= 0].sum()
        mdp.update(counted_shares=None, n_unseen=0 if mdp["counts"] is None else int(lacking))


def _state_degrees(network: Fields) -> None:
    if "degrees" not in network and network["coordinates"] is not None:
        # Any fit in such a file measured its turns by this rule.
        network["degrees"] = not (np.abs(network["coordinates"]) > [180, 90]).any()


def _attributes_to_expressions(features: Fields) -> None:
    """Version 1 held the names of attributes, and of their categories only the commonest."""

    def quoted(name: str) -> str:
        return f"`{name.replace('`', '``')}`"

    terms = features["terms"]
    factors = dict.fromkeys(factor for term in terms for factor in term if factor[1] is not None)
    features["names"] = tuple(
        "*".join(name if of is None else f"{name}={of}" for name, of in term) for term in terms
    )
    features["terms"] = tuple(tuple((quoted(name), of) for name, of in term) for term in terms)
    features["categories"] = {
        quoted(name): (usual, *(of for other, of in factors if other == name and of != usual))
        for name, usual in features.pop("baselines")
    }


def _unset_default_errors(specification: Fields) -> None:
    # Before there were clusters, "hessian" was only the default, whether valid or not.
    if "cluster" not in specification and specification["errors"] == "hessian":
        specification["errors"] = None


def _gather_specification(fit: Fields) -> None:
    """The user's choices were among a fit's own fields."""
    held = zip(fit["names"], fit["weights"].tolist(), fit["is_fixed"], strict=True)
    choices = {
        "fixed": {name: weight for name, weight, is_fixed in held if is_fixed},
        "l2": fit["l2"].tolist(),
        "errors": fit["errors"],
        "cluster": fit.pop("cluster"),
        "estimator": fit.pop("estimator"),
        "solver": "newton" if fit["iterates"] is None else "gradient",
    }
    fit["specification"] = Record("max_ent_specification", choices)


def _specify_network(fit: Fields) -> None:
    """Such a file kept no data, and so is never refitted by these choices."""
    estimator = "matching" if np.isnan(fit["log_likelihood"]) else "likelihood"
    fit["specification"] = Record(
        "max_ent_specification", {"estimator": estimator, "errors": "none"}
    )


def _share_specification(fit: Fields) -> None:
    fit["specification"] = fit["pooled"].fields["specification"]


def _state_how_it_learned(settings: Fields) -> None:
    """These were not yet choices. With them, a training goes on exactly."""
    settings.update(batch_episodes=4, exploration=0.0, weighting="discounted", bold_updates=None)


def _name_bandit_fields(particular: str, bandit: Fields) -> None:
    """Version 1 held a bandit's attributes as they were: scratch space, a user's own and all."""
    names = {"_labels": "arms", "_table": "statistics", "_stream": "random_stream"}
    names |= {"_names": "feature_names", "_journal": "decisions", "_model": "regression"}
    ours = f"{_OF_EVERY_BANDIT} {particular}".split()
    attributes = {name: bandit.pop(name) for name in list(bandit)}
    bandit["user_attributes"] = {name: attributes[name] for name in attributes if name not in ours}
    for name in (attributes.keys() & ours) - {"_indices", "_classifier", "_upcoming", "_scored"}:
        bandit[names.get(name, name.removeprefix("_"))] = attributes[name]


_OF_EVERY_BANDIT = """reward_range _labels _indices _table _settings _stream _n_decisions
    _n_features _names _waiting _journal"""
_WITH_AN_ORACLE = "_ridge _model _oracle _examples _fit_size _classifier _upcoming _scored"
_BANDITS = {
    **dict.fromkeys(["ucb", "klucb", "thompson_sampling"], ""),
    "explore_then_commit": "n_explore",
    "lin_ucb": "_ridge _model _alpha",
    "epsilon_greedy": f"{_WITH_AN_ORACLE} _epsilon _refit_every",
    "contextual_explore_then_commit": f"{_WITH_AN_ORACLE} n_explore _commit_at",
}

MIGRATIONS: dict[int, dict[str, Callable[[Fields], None]]] = {
    1: {
        "mdp": _count_unseen_pairs,
        "network": _state_degrees,
        "route_features": _attributes_to_expressions,
        "max_ent_fit": _gather_specification,
        "neural_reward": _specify_network,
        "group_fit": _share_specification,
        "class_fit": _share_specification,
        "route_specification": _unset_default_errors,
        "training_settings": _state_how_it_learned,
        **{tag: partial(_name_bandit_fields, names) for tag, names in _BANDITS.items()},
    },
}
"""For each past version, by tag, what changes a record's fields in place to the next version's.

The records within those fields have been changed already. A migration may change them further, or
make new ones, in the next version's form.
"""

FORMAT_VERSION = max(MIGRATIONS) + 1
