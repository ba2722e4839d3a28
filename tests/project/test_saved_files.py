"""Files from every release open; faulty ones get a message; a failed save loses nothing."""

import dataclasses
import io
import json
import pickle
import pkgutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from project.write_samples import FOLDER, contents

import ulterior as ul
from ulterior.core.archive.schemas import SCHEMAS

KNOWN = json.loads((FOLDER / "contents.json").read_text())
FIT = FOLDER / "MaxEntFit.ul"


@pytest.mark.parametrize("kind", KNOWN)
def test_a_released_file_opens_whole_and_can_be_reported(kind, tmp_path):
    result = ul.load(FOLDER / f"{kind}.ul")
    assert (type(result).__name__, contents(result)) == (kind, KNOWN[kind])
    result.save(tmp_path / "again")
    assert contents(ul.load(tmp_path / "again")) == KNOWN[kind]
    ul.report.write_page(result, tmp_path / "page.html")
    assert "<h1>" in (tmp_path / "page.html").read_text()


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
        assert bandit.saved_fields().keys() - NEVER_SAVED <= set(attributes.values())
        assert all(hasattr(bandit, attribute) for attribute in attributes.values())


def altered(path, change):
    with zipfile.ZipFile(FIT) as source, zipfile.ZipFile(path, "w") as target:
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
    "change", [(b'"version": 1', b'"version": 99'), (b"imitate.MaxEntFit", b"os.system")]
)
def test_a_newer_file_asks_for_an_upgrade(change, tmp_path):
    with pytest.raises(ul.InputError, match=r"Upgrade|newer"):
        ul.load(altered(tmp_path / "file", lambda _, content: content.replace(*change)))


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
