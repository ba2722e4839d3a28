"""Several processes, and one bandit's file."""

import copy
import multiprocessing
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import ulterior as ul


@pytest.fixture
def path(tmp_path):
    ul.bandits.ThompsonSampling(["a", "b"], log=True, seed=0).save(tmp_path / "shared.ul")
    return tmp_path / "shared.ul"


@pytest.mark.parametrize("duplicate", [lambda bandit: bandit, copy.deepcopy])
def test_saving_over_anothers_decisions_is_refused(path, duplicate, monkeypatch):
    first, second = ul.load(path), duplicate(ul.load(path))
    first.decide_many(5), second.decide_many(3)
    first.save(path)
    monkeypatch.chdir(path.parent)
    with pytest.raises(ul.InputError, match="has changed since"):
        second.save("./shared.ul")
    second.save("other.ul")
    assert [len(ul.load(name).pending) for name in (path, "other.ul")] == [5, 3]


def test_the_bandit_that_wrote_the_file_is_refused_too(path):
    (maker := ul.UCB(2)).save(path)
    with ul.bandits.updating(path) as later:
        later.decide()
    with pytest.raises(ul.InputError, match="has changed since"):
        maker.save(path)


def test_a_file_that_was_only_touched_or_deleted_can_be_saved(path):
    bandit = ul.load(path)
    for meddle in (lambda: None, lambda: os.utime(path, (0, 0)), path.unlink):
        meddle()
        bandit.decide()
        bandit.save(path)
    assert ul.load(path).pending == [0, 1, 2]
    assert str(path.parent).encode() not in zipfile.ZipFile(path).read("ulterior.json")


def decide_in_turn(path):
    with ul.bandits.updating(path) as bandit:
        return bandit.decide().id


def decide_if_first(path):
    decision = (bandit := ul.load(path)).decide()
    try:
        bandit.save(path)
    except ul.InputError:
        return None
    return decision.id


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("work", [decide_in_turn, decide_if_first])
def test_racing_processes_lose_no_saved_decision(path, work):
    work(path)
    with multiprocessing.Pool(3) as pool:
        ids = [id_ for id_ in pool.map(work, [path] * 40, chunksize=1) if id_ is not None]
    assert [0, *sorted(ids)] == ul.load(path).pending
    assert work is decide_if_first or len(ids) == 40


def test_threads_may_save_one_bandit_at_once(path):
    bandit = ul.load(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (bandit.decide(), bandit.save(path)), range(20)))
    assert ul.load(path).pending == list(range(20))


def test_an_error_leaves_the_file_as_it_was(path):
    with pytest.raises(ul.InputError, match="outside"), ul.bandits.updating(path) as bandit:
        bandit.update(bandit.choose(), 7)
    assert not ul.load(path).pending
