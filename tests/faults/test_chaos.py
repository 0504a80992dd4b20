import pytest

from tests.faults import chaos


@pytest.mark.integration
async def test_one_fault_of_every_kind_loses_and_changes_nothing(tmp_path):
    report = await chaos.run(tmp_path, seed=0, requests=240, faults=13)
    assert (report.problems, report.answered >= 240, len(report.faults)) == ([], True, 13)
    assert all((report.rows_moved, report.calls, report.cache["restored"]))
