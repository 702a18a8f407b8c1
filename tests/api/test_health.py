from launcher.api.health import judge_ranks
from launcher.runs.link_report import RankReport

WELL = {
    "torch": "2",
    "device": "H100",
    "on_gpu": True,
    "shared_memory": 2**34,
    "open_files": 2**16,
    "locked_memory": -1,
    "infiniband": True,
    "sees_run": True,
    "rate": 4e10,
}


def test_doctor_names_the_hosts_that_are_unwell():
    nodes = [
        {"neighbours": [9, 9], "shared_memory": 2**26},
        {"neighbours": [9, 1]},
        {"neighbours": [1, 1]},
        {"neighbours": [1, 9], "sees_run": False, "locked_memory": 2**16},
    ]
    ranks = [RankReport(rank=n, host=f"g{n}", **WELL | node) for n, node in enumerate(nodes)]
    unwell = {one.check: (one.result, one.detail.partition(":")[0]) for one in judge_ranks(ranks) if one.result != "ok"}
    assert unwell == {
        "/dev/shm": ("warning", "g0"),
        "links": ("warning", "g2"),
        "work folder": ("failed", "g3"),
        "locked memory": ("warning", "g3"),
    }
