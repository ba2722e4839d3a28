"""How lists of links come to have holes: each place sees a passing trip with some chance.

Links may be lost at random, or only a few may have sensors. A trip that a sensor did not see is
then known to have gone another way, which is evidence too. One model serves both, with two chances
that are fitted: one for the places that saw some other trip, and one for the rest. If links are
lost at random the two are equal, and with fixed sensors the second is 0. Were a trip's own
sightings to count, each would look like a sensor; they are left out, as Good (1953) does.

A sensor may also report a trip twice, with a chance of its own.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, log_expit

from ulterior.core.arrays import offsets_of, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.labels import label_key
from ulterior.routes.attributes import attribute_name
from ulterior.routes.network import Place, is_blank
from ulterior.routes.sighted.likelihood import Chances
from ulterior.routes.sightings import Sightings

NO_SENSOR = -1
_MOST_KINDS, _SUREST = 20, 50.0
_PENALTY = 0.04  # On the log-odds, which it keeps finite where a sensor never fails.


class SensorKinds(NamedTuple):
    """The kinds of link that have each their own chance of seeing a trip.

    Attributes:
        of_link: Each link's, or `NO_SENSOR`. For sightings at nodes, that of its head.
        is_lone: Whether just one trip was seen there, which makes the link kind 0 for that trip.
    """

    names: tuple[str, ...]
    of_link: Ints
    is_lone: Ints

    @classmethod
    def of(cls, sightings: Sightings, attribute: str | None) -> Self:
        """Return those that an attribute of links gives, or else the sightings themselves."""
        if attribute is not None:
            return cls(*_named_kinds(sightings, attribute), np.zeros(0, np.int64))
        n_links, (start, links) = np.int64(len(sightings.network.links)), sightings.options()
        keys = segment_of(sightings.start)[segment_of(start)] * n_links + links
        trips, links = np.divmod(np.unique(keys[_is_inner(sightings)[segment_of(start)]]), n_links)
        copies = np.ceil(sightings.weights).clip(0, 1 if sightings.sampled else None)
        counts = sums_by(links, copies[trips], int(n_links))
        names = "where no other trip was seen", "where another was"
        return cls(names, (counts > 0).astype(np.int64), np.flatnonzero(counts == 1))


def _is_inner(sightings: Sightings) -> Bools:
    """A trip's ends may be known by other means than a sensor."""
    is_inner = np.ones(len(sightings.places), np.bool_)
    is_inner[sightings.start[:-1]] = is_inner[sightings.start[1:] - 1] = False
    return is_inner


def _named_kinds(sightings: Sightings, attribute: str) -> tuple[tuple[str, ...], Ints]:
    network = sightings.network
    name = attribute_name(network, attribute)
    if sightings.given_as == "node" or name not in network.link_attributes:
        raise InputError("sensors must be an attribute of links, for trips that list links.")
    values = network.link_attributes[name]
    has_none = is_blank(values) | (values == ("0" if values.dtype.kind == "U" else 0))
    kinds, of_link = np.unique(values[~has_none], return_inverse=True)
    if len(kinds) > _MOST_KINDS:
        raise InputError(
            f"{name} has {len(kinds):,} values, and each kind of sensor gets a chance of its own. "
            f"Give {_MOST_KINDS} kinds at most, such as 1 for a sensor and 0 for none."
        )
    every = np.full(len(values), NO_SENSOR)
    every[~has_none] = of_link
    return tuple(f"where {name} is {label_key(kind)}" for kind in kinds.tolist()), every


class Sensors:
    """An `Observer`. Its parameters are the log-odds of each kind's seeing a trip, and of a repeat.

    Args:
        own: Whether the kinds were found from these same sightings.
    """

    end_logs: tuple[Floats | float, Floats | float] = 0.0, 0.0
    by_option = True

    def __init__(self, sightings: Sightings, kinds: SensorKinds, own: bool) -> None:
        self.origin: Place = sightings.given_as
        self.trip_start, self.option_start, self.links = _options(sightings, kinds)
        self.paces: Ints = np.zeros(len(sightings), np.int32)
        self.penalties = np.full(len(kinds.names) + 1, _PENALTY)

        sighting, first = segment_of(self.option_start), self.trip_start[:-1]
        self._is_later = ~np.isin(sighting, first)
        links = np.where(self._is_later, self.links, 0)  # A first option may be a node.
        self._of_link, self._passed = kinds.of_link, kinds.of_link[links]
        self._seen = np.where(np.isin(links, kinds.is_lone) & own, 0, self._passed)
        # A trip is taken to end where it is last seen, so that sighting is certain.
        places = self.links[self.option_start[:-1]]
        moves = np.maximum.reduceat(places, first) != np.minimum.reduceat(places, first)
        is_last = np.isin(sighting, (self.trip_start[1:] - 1)[moves | (self.origin == "node")])
        self._is_chance = self._is_later & ~is_last
        self.start = self._first_guess(places)

    def chances(self, parameters: Floats) -> Chances:
        parameters = parameters.clip(-_SUREST, _SUREST)  # A line search may try any.
        seen, unseen = np.append(log_expit([parameters, -parameters])[:, :-1], [[0], [0]], axis=1)
        once = log_expit(-parameters[-1])
        options = once + self._is_chance * seen[self._seen] - self._is_later * unseen[self._passed]
        stays = parameters[-1] - seen[self._seen] + unseen[self._passed]
        return Chances(unseen[None, self._of_link], np.exp(options), np.exp(stays), 1.0)

    def gradient(self, parameters: Floats, derivatives: Chances) -> Floats:
        entered, options, stays, _ = derivatives

        def by_kind(kinds: Ints, counts: Floats) -> Floats:
            return sums_by(kinds - NO_SENSOR, counts, len(parameters))[1:]

        hits = by_kind(self._seen, self._is_chance * options - stays)
        misses = by_kind(self._of_link, entered[0])
        misses -= by_kind(self._passed, self._is_later * options - stays)
        hits, misses = np.append(hits, stays.sum()), np.append(misses, (options - stays).sum())
        return np.asarray(hits * expit(-parameters) - misses * expit(parameters))

    def _first_guess(self, places: Ints) -> Floats:
        """Take every sensor to be fairly reliable, and every repeat to be no loop."""
        counts = np.bincount(self._seen[self._is_chance] - NO_SENSOR, minlength=len(self.penalties))
        repeats = np.count_nonzero(np.diff(places) == 0)
        return np.append(np.where(counts[1:] > 0, 0.0, -5.0), np.log((repeats + 0.2) / len(places)))


def _options(sightings: Sightings, kinds: SensorKinds) -> tuple[Ints, Ints, Ints]:
    """Return where each trip's sightings and each sighting's options start, and those options."""
    (start, links), trip = sightings.options(), segment_of(sightings.start)
    sighting, first = segment_of(start), sightings.start[:-1]
    kept = kinds.of_link[links] != NO_SENSOR
    is_blind = sums_by(sighting, kept, len(trip)) == 0
    if sightings.given_as == "node":  # The first is the node itself, however often it is repeated.
        moves = np.cumsum(np.diff(sightings.places, prepend=0) != 0)
        kept = (moves > moves[first][trip])[sighting]
        links = np.append(sightings.places[first], links[kept])
        sighting = np.append(first, sighting[kept])
    elif len(blind := np.flatnonzero(is_blind & _is_inner(sightings))):
        link = sightings.network.links[sightings.places[blind[0]]]
        raise InputError(
            f"Trip {sightings.ids[trip[blind[0]]].item()!r} was seen on link {link!r}, which has "
            "no sensor. Mark that link too; or name no sensors, and they are found from the trips."
        )
    else:
        kept |= is_blind[sighting]
        links, sighting = links[kept], sighting[kept]
    used, sizes = np.unique(sighting, return_counts=True)
    links = links[np.argsort(sighting, kind="stable")]
    return offsets_of(np.bincount(trip[used])), offsets_of(sizes), links
