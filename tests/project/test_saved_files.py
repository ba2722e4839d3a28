"""Files from every release open; faulty ones get a message; a failed save loses nothing."""

import dataclasses
import io
import json
import pickle
import pkgutil
import re
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from project.live_samples import continued
from project.write_samples import contents

import ulterior as ul
from ulterior.core.archive.migrations import FORMAT_VERSION
from ulterior.core.archive.schemas import SCHEMAS

FOLDER = Path(__file__).with_name("saved")
FIT = FOLDER / "MaxEntFit.ul"
KNOWN = {
    index.with_name(f"{name}.ul"): expected
    for index in sorted(FOLDER.rglob("contents.json"))
    for name, expected in json.loads(index.read_text()).items()
}
CONTINUED = {
    index.with_name(f"{name}.ul"): expected
    for index in sorted(FOLDER.rglob("continued.json"))
    for name, expected in json.loads(index.read_text()).items()
}


def short_name(path):
    return path.relative_to(FOLDER).as_posix()


@pytest.mark.parametrize("path", KNOWN, ids=short_name)
def test_an_earlier_file_gives_the_same_table(path, tmp_path):
    result = ul.load(path)
    assert type(result).__name__ == path.stem.partition("-")[0]
    result.save(tmp_path / "again")
    for found in (result, ul.load(tmp_path / "again")):
        had_no_table = isinstance(KNOWN[path][0], str)
        assert ([repr(found)] if had_no_table else contents(found)) == KNOWN[path]


def test_every_kind_is_in_a_sample():
    manifests = "".join(zipfile.Path(path, "ulterior.json").read_text() for path in KNOWN)
    sampled = re.findall(r'"object": \[\d+, "(\w+)"', manifests)
    assert not SCHEMAS.keys() - sampled, "Add these to write_samples.py, and run it."


@pytest.mark.parametrize(
    "path", {path.name: path for path in reversed(KNOWN)}.values(), ids=short_name
)
def test_the_oldest_file_of_each_kind_can_be_reported(path, tmp_path):
    ul.report.write_page(ul.load(path), tmp_path / "page.html")
    assert "<h1>" in (tmp_path / "page.html").read_text()


RENAMED = {
    "_labels": "arms",
    "_table": "statistics",
    "_stream": "random_stream",
    "_names": "feature_names",
    "_journal": "decisions",
    "_model": "regression",
}
"""Fields that a migration renames, apart from dropping a leading underscore."""

RESHAPED = {
    "routes.RouteFeatures": {"terms", "baselines"},
    "routes.Specification": {"errors"},
}
"""Fields whose values a migration changes or drops, by their tag in the file."""


def fields_in(path):
    """Count each (name, value) of a field anywhere in a file, read without the library's help."""
    found, shared = Counter(), {}

    def plain(value):
        match value:
            case {"array": number}:
                array = np.load(io.BytesIO(archive.read(f"{number}.npy")))
                return shared.setdefault(number, (array.dtype, array.shape, array.tobytes()))
            case {"same": number}:
                return shared[number]
            case {"object": [number, tag, fields]}:
                for name, item in zip(fields, map(plain, fields.values()), strict=True):
                    if name not in NEVER_SAVED | RESHAPED.get(tag, set()):
                        found[RENAMED.get(name, name.removeprefix("_")), item] += 1
                return shared.setdefault(number, "an object")
            case dict():
                return tuple((kind, plain(item)) for kind, item in value.items())
            case list():
                return tuple(map(plain, value))
        return repr(value)

    with zipfile.ZipFile(path) as archive:
        plain(json.loads(archive.read("ulterior.json"))["result"])
    return found


@pytest.mark.parametrize("path", [*KNOWN, *CONTINUED], ids=short_name)
def test_every_field_of_an_earlier_file_survives(path, tmp_path):
    ul.load(path).save(tmp_path / "again")
    earlier = fields_in(path)
    assert earlier
    assert [name for name, _ in earlier - fields_in(tmp_path / "again")] == []


@pytest.mark.parametrize("path", CONTINUED, ids=short_name)
def test_a_bandit_or_a_training_goes_on_as_its_own_release_did(path, tmp_path):
    if "neural" in path.stem:
        pytest.importorskip("jax")
    ul.load(path).save(tmp_path / "again")
    for source in (path, tmp_path / "again"):
        for name, values in continued(ul.load(source)).items():
            expected = CONTINUED[path][name]
            assert values == (expected if name == "arms" else pytest.approx(expected)), name


NEVER_SAVED = {"_revisions", "_indices", "_classifier", "_upcoming", "_scored"}
"""What a live bandit makes afresh once it is loaded."""


@pytest.mark.parametrize("tag", SCHEMAS)
def test_a_class_agrees_with_its_schema(tag):
    location, attributes = SCHEMAS[tag]
    cls = pkgutil.resolve_name(location)
    assert f"{cls.__module__}.{cls.__qualname__}" == location
    assert not [name for name in attributes if name.startswith("_")]
    if dataclasses.is_dataclass(cls):
        assert {field.name for field in dataclasses.fields(cls)} == set(attributes.values())
    else:
        bandit = cls(2, 9) if "explore" in tag else cls(2)
        bandit.update_many(bandit.choose_many([[1.0]]), [1.0], [[1.0]])
        assert bandit.saved_fields().keys() <= set(attributes.values())
        assert all(hasattr(bandit, name) for name in {*attributes.values()} - {"user_attributes"})


def altered(path, change, original=FIT):
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return path


@pytest.mark.parametrize(
    "content", [b"", b"state,action\n", FIT.read_bytes()[:900], pickle.dumps(1)], ids=len
)
def test_a_foreign_or_truncated_file_is_named(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ul.InputError, match="not a saved ulterior result"):
        ul.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (f'"version": {FORMAT_VERSION}, "result"', '"version": 99, "results"', "version 99"),
        ('"training"', '"os.system"', "kind 'os.system'"),
        ('"adam", {', '"lion", {', "kind 'lion'"),
        ('"adam", {', '"adam", {"decay": 1, ', "field 'decay' of the kind 'adam'"),
        ('{"tuple":', '{"set":', "kind of value ['set']"),
        ('"seed": 0', '"seed": {"generator": {"dict": [["bit_generator", "New"]]}}', "'New'"),
    ],
)
def test_a_newer_file_asks_for_an_upgrade_and_is_not_called_damaged(old, new, named, tmp_path):
    def change(_, content):
        return content.replace(old.encode(), new.encode())

    ul.load(FOLDER / "Training.ul").save(tmp_path / "today")
    with pytest.raises(ul.InputError, match="Upgrade") as raised:
        ul.load(altered(tmp_path / "file", change, tmp_path / "today"))
    message = str(raised.value).removeprefix(str(tmp_path))
    assert (named in message, "damaged" in message) == (True, False)


@pytest.mark.parametrize(
    "name", ["UCB", "ExploreThenCommit", "LinUCB", "EpsilonGreedy", "ContextualExploreThenCommit"]
)
def test_attributes_that_a_user_set_on_a_bandit_survive(name, tmp_path):
    # Version 1 wrote every attribute. Some of these have the names of today's fields.
    own = {"campaign": "spring", "alpha": 7, "settings": [1], "_note": 2, "user_attributes": 3}

    def change(member, content):
        if member != "ulterior.json":
            return content
        manifest = json.loads(content)
        manifest["result"]["object"][2] |= own | {"prior": {"object": [99, *PRIOR]}}
        return json.dumps(manifest)

    original = FOLDER / f"{name}.ul"
    ul.load(altered(tmp_path / "old", change, original)).save(tmp_path / "again")
    for source in ("old", "again"):
        bandit = ul.load(tmp_path / source)
        assert {key: getattr(bandit, key) for key in own} == own
        assert bandit.prior == ul.bandits.RewardEstimate(0.5, 0.25, 0.75)
        assert vars(bandit).keys() - vars(ul.load(original)).keys() == {*own, "prior"}
        assert contents(bandit) == KNOWN[original]


PRIOR = "bandits.RewardEstimate", {"value": 0.5, "low": 0.25, "high": 0.75}


def test_a_users_own_class_is_refused_and_nothing_is_written(tmp_path):
    class Mine(ul.UCB):
        pass

    with pytest.raises(ul.InputError, match="A Mine cannot be saved"):
        Mine(2).save(tmp_path / "file")
    assert not (tmp_path / "file").exists()


def test_a_pickle_inside_a_file_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.save(trap := io.BytesIO(), np.array([Trap()]), allow_pickle=True)
    file = altered(tmp_path / "file", lambda name, old: trap.getvalue() if ".npy" in name else old)
    with pytest.raises(ul.InputError):
        ul.load(file)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("mishap", "code"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))", 1),
        ("numpy.save = lambda *_, **__: os.kill(os.getpid(), 9)", -9),
    ],
    ids=["no room", "killed"],
)
def test_a_failed_save_leaves_the_earlier_file_whole(mishap, code, tmp_path):
    (target := tmp_path / "result").write_bytes(earlier := FIT.read_bytes())
    script = (
        "import numpy, os, resource, sys, ulterior as ul; fit = ul.load(sys.argv[1])\n"
        f"{mishap}; fit.save(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", script, target], capture_output=True, text=True)
    assert (done.returncode, target.read_bytes()) == (code, earlier)
    assert code < 0 or "Cannot write" in done.stderr
