import pytest

from tests.faults import chaos


@pytest.mark.integration
async def test_one_fault_of_every_kind_loses_and_changes_nothing(model):
    report = await chaos.run(model, seed=0, requests=240, faults=12)
    assert (report.problems, report.answered, len(report.faults)) == ([], 240, 12)
    assert report.rows_moved
