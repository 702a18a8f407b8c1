import pytest


@pytest.mark.slow
def test_the_drill_recovers_from_each_fault_bit_for_bit(fm):
    report = fm("drill", "--hang_timeout=4", "--json").json
    assert [(one["fault"], one["same_losses"]) for one in report["faults"] if one["recovery_s"]] == [
        (kind, True) for kind in ("killed rank", "kill during a save", "frozen rank", "preemption")
    ]
    assert (report["faults"][-1]["repeated"], report["largest_difference"]) == (0, 0)
