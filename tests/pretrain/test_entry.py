"""The entry point as a process."""

import json
import os
import subprocess
import sys

import pytest

from launcher.errors import EXIT_BAD_INPUT
from launcher.hardware.host import describe_processor
from tests.pretrain.helpers import torchrun
from tests.support.training import entry_args, losses, train


@pytest.mark.slow
def test_torchrun_starts_the_script_and_only_rank_0_speaks():
    said = torchrun(2, entry_args("ranks", n_gpus=2, batch_size=2))
    assert losses("ranks") == pytest.approx(train(), abs=1e-4)
    assert said.count("Starting from new weights") == said.count("step 6/6") == 1


def test_the_package_runs_as_a_module_and_names_a_wrong_argument():
    command = [sys.executable, "-m", "launcher.pretrain", "--train_itres", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == EXIT_BAD_INPUT
    assert "Did you mean --train_iters?" in done.stderr


FIRST_FOLDER_FAILS = """
import errno, runpy, sys
met = []
def fail_once(event, args):
    if event == "os.mkdir" and "new-cache" in str(args[0]) and not met:
        met.append(open("met", "w"))
        raise OSError(errno.EIO, "Input/output error", args[0])
sys.addaudithook(fail_once)
runpy.run_module("launcher.pretrain", run_name="__main__")
"""


@pytest.mark.slow
def test_a_passing_fault_where_the_cache_is_first_made_is_tried_again(monkeypatch):
    """torch would make that folder as it is imported."""
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    args = entry_args(cache_dir="new-cache", train_iters=1)
    done = subprocess.run([sys.executable, "-c", FIRST_FOLDER_FAILS, *args], capture_output=True, text=True, timeout=90)
    assert (done.returncode, os.path.exists("met")) == (0, True), done.stderr


SHOW_SET_UP = """
import json, os, resource
from launcher.pretrain import entry
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
os.sched_getaffinity = lambda _: range(64)
entry._set_up_compiler("cache")
entry._allow_many_sockets()
variables = [os.environ.get(f"TORCHINDUCTOR_{name}") for name in ("CACHE_DIR", "COMPILE_THREADS")]
print(json.dumps([*variables, resource.getrlimit(resource.RLIMIT_NOFILE)[0]]))
"""


@pytest.mark.parametrize(("ranks", "shares_cache", "files"), [(8, True, 1080), (256, False, 3064), (2048, False, 4096)])
def test_many_ranks_get_sockets_and_compile_on_their_own_nodes(ranks, shares_cache, files):
    env = {name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")}
    env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": "8"}
    shown = json.loads(subprocess.check_output([sys.executable, "-c", SHOW_SET_UP], env=env, timeout=60))
    assert shown[1:] == ["8", files]
    assert (shown[0] and os.path.dirname(shown[0])) == (os.path.abspath("cache/compile") if shares_cache else None)


COMPILE_AND_COMPARE = """
import os
from launcher.pretrain import entry
entry._set_up_compiler("cache")
import torch
numbers = torch.rand(64, 64)
torch.testing.assert_close(torch.compile(lambda x: x * 2 + 1)(numbers), numbers * 2 + 1)
print(os.environ["TORCHINDUCTOR_CACHE_DIR"])
"""


@pytest.mark.slow
@pytest.mark.skipif("avx512f" not in describe_processor("flags"), reason="needs AVX-512")
def test_code_that_was_compiled_for_another_processor_is_not_used(monkeypatch):
    """Not even in a folder that the user has named."""

    def compile_for(instructions):
        env = os.environ | {"ATEN_CPU_CAPABILITY": instructions}
        return subprocess.check_output([sys.executable, "-c", COMPILE_AND_COMPARE], env=env, text=True).strip()

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    first = compile_for("avx512")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", first)
    assert compile_for("avx2") == first
