"""Every result has the `save`, `table` and `summary` that the manual promises."""

import inspect

import pytest
from project.test_saved_files import KNOWN, short_name

import ulterior as ul
from ulterior.core.archive.file import Saveable
from ulterior.core.archive.schemas import SCHEMAS
from ulterior.core.exports import Exportable

PACKAGES = [ul, ul.analyse, ul.bandits, ul.imitate, ul.learn, ul.plan, ul.routes]
PUBLIC = {getattr(package, name) for package in PACKAGES for name in package.__all__}
NOT_RESULTS = {"Demonstrations", "Features", "Lines", "MDP", "Network"}
"""What public functions return besides results and plain values: problems and data."""


def returned_classes():
    for function in filter(inspect.isfunction, PUBLIC):
        returned = function.__annotations__["return"]
        if isinstance(returned, str):
            returned = function.__globals__.get(returned)
        if inspect.isclass(returned) and returned.__module__.startswith("ulterior."):
            yield returned


RESULTS = {cls for cls in returned_classes() if cls.__name__ not in NOT_RESULTS}
RESULTS |= {cls for cls in filter(inspect.isclass, PUBLIC) if issubclass(cls, Exportable)}


@pytest.mark.parametrize("cls", sorted(RESULTS, key=repr), ids=lambda cls: cls.__name__)
def test_a_result_has_a_table_a_summary_and_a_schema(cls):
    assert issubclass(cls, Exportable)
    assert issubclass(cls, Saveable)
    if not inspect.isabstract(cls):
        assert cls.table is not Exportable.table
        assert f"{cls.__module__}.{cls.__name__}" in {each.location for each in SCHEMAS.values()}


@pytest.mark.parametrize("path", KNOWN, ids=short_name)
def test_a_saved_result_says_what_it_is(path):
    result = ul.load(path)
    assert (type(result) in RESULTS) == isinstance(result, Exportable)
    if isinstance(result, Exportable):
        assert len({len(column) for column in result.table().values()}) == 1
        assert result.summary().strip()
