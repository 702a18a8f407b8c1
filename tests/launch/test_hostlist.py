import os
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import InputError
from launcher.launch.hostlist import expand_hosts, read_hosts
from tests.support.files import write


def test_host_lists():
    assert expand_hosts("g[09-11,7],h7 r[1-2]n[0-1].x") == [
        *["g09", "g10", "g11", "g7", "h7"],
        "r1n0.x",
        "r1n1.x",
        "r2n0.x",
        "r2n1.x",
    ]
    assert read_hosts(str(write("hosts", "# pool\r\na slots=8\r\n\r\nb[1-2]  # spare\r\n")))[0] == {
        "a": 8,
        "b1": None,
        "b2": None,
    }


@pytest.mark.parametrize("text", ["g[1-", "g]", "g[3-1]", "g[a]", "g[]", "g[1-999999999]", "a[1-999]b[1-999]"])
def test_bad_host_lists(text):
    with pytest.raises(InputError):
        expand_hosts(text)


@pytest.mark.skipif(not shutil.which("scontrol"), reason="needs Slurm's scontrol")
@given(
    st.lists(
        st.from_regex(r"(g|gpu-|r[12]n)(0?[0-9]|1[0-2])(-ib)?", fullmatch=True), min_size=1, max_size=20, unique=True
    )
)
def test_any_list_that_slurm_prints_is_expanded_back(hosts):
    config = write("slurm.conf", "ClusterName=none\nSlurmctldHost=localhost\n").absolute()
    printed = subprocess.check_output(
        ["scontrol", "show", "hostlist", ",".join(hosts)], env=os.environ | {"SLURM_CONF": str(config)}
    )
    assert expand_hosts(printed.decode().strip()) == hosts
