import pytest


@pytest.mark.slow
def test_the_drill_recovers_from_each_fault_bit_for_bit(fm, monkeypatch):
    monkeypatch.delenv("FMLAUNCH_STORAGE_PATIENCE")  # A job has to outlast the seconds in which its disk is full.
    report = fm("drill", "--hang_timeout=4", "--json").json
    faults = {one["fault"]: one for one in report["faults"] if one["recovery_s"] and one["same_losses"]}
    assert list(faults)[:4] == ["killed rank", "kill during a save", "frozen rank", "preemption"]
    assert (len(faults), report["largest_difference"]) == (11, 0)
    assert [faults[kind]["repeated"] for kind in ("preemption", "full disk", "damaged cache")] == [0, 0, 0]
    assert faults["damaged checkpoint"]["repeated"] >= 10
    assert all(one["took_effect"] and one["checkpoint_whole"] and not one["unmet"] for one in faults.values())
