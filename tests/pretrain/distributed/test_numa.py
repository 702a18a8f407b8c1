import pytest

from launcher.pretrain.distributed import numa
from tests.support.files import write

ADDRESSES = [f"0000:{bus:02x}:00.0" for bus in (0x18, 0x2A, 0x9A, 0xAB)]
FIRST, SECOND = {*range(16), *range(32, 48)}, {*range(16, 32), *range(48, 64)}
ALL = FIRST | SECOND


@pytest.mark.parametrize(
    ("sockets", "allowed", "expected"),
    [
        ("0011", ALL, [FIRST, FIRST, SECOND, SECOND]),
        ("0011", FIRST, [FIRST] * 4),
        ("0000", ALL, [ALL] * 4),
        ("0001", ALL, [ALL, ALL, ALL, SECOND]),
        ("????", ALL, [ALL] * 4),
    ],
    ids=["two sockets", "a job with one socket's cores", "all on one socket", "crowded", "not known"],
)
def test_a_rank_keeps_to_its_gpus_cores_unless_that_leaves_it_fewer(sockets, allowed, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    for address, socket in zip(ADDRESSES, sockets, strict=True):
        if socket != "?":
            write(tmp_path / address / "local_cpus", ["0000ffff,0000ffff\n", "ffff0000,ffff0000\n"][int(socket)])
    assert [numa.cores_for(rank, ADDRESSES, allowed) for rank in range(4)] == expected
