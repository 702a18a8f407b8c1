import contextlib
import gc
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from launcher import console
from launcher.cli.main import invoke
from tests.support import fork_server, nvml
from tests.support.files import write

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Two test processes share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(fork_server.YOUNG_OBJECTS)

OF_A_JOB = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "MASTER_", "WORLD_SIZE", "RANK", "JEEVES_", "OPTS", "FMLAUNCH_")


@pytest.fixture(autouse=True)
def empty_folder(request, tmp_path, monkeypatch):
    """Every test runs in an empty folder, outside any job, and on the CPU unless it is about GPUs."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(OF_A_JOB)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FMLAUNCH_STORAGE_PATIENCE", "0.2")
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("FMLAUNCH_DEVICE", "cpu")


@pytest.fixture(autouse=True)
def printed_messages():
    with console.attached():
        yield


def pytest_configure(config):
    """One fork server for all of xdist's workers, which inherit the variable."""
    if not hasattr(config, "workerinput"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        # The machine's timing is kept in the user's cache, which is no place for one made beside other tests.
        os.environ.setdefault(
            "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")
        )
        os.environ["XDG_CACHE_HOME"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="cache-"))
        os.environ["FORK_SERVER"] = stack.enter_context(fork_server.running())


@pytest.fixture
def quick_starts(monkeypatch):
    """torchrun and the trainer are forked, with their imports done."""
    monkeypatch.setenv("PYTHONPATH", str(fork_server.CLIENT_FOLDER), prepend=os.pathsep)


@pytest.fixture
def lean_starts(monkeypatch, tmp_path_factory):
    """torchrun is a real descendant, which gets its signals, but leaves out a part of torch that it does not use."""
    # A copy, since a snapshot takes the whole repository of a folder on the path.
    folder = shutil.copytree(fork_server.LEAN_FOLDER, tmp_path_factory.mktemp("lean"), dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all of torch and transformers.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU that torch can use")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def fm(capfd):
    """Runs the command line in this process."""

    def run(*args):
        capfd.readouterr()
        status = invoke([str(arg) for arg in args])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def dry(fm):
    return lambda *args: fm("--dry-run", "--json", *args).json


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def gpus(nvml_library, monkeypatch):
    """Gives this process a machine with GPUs: the real binding, over a stand-in for the driver's library."""
    return nvml.load(nvml_library, monkeypatch)


@pytest.fixture(scope="session")
def hub_model():
    """Fetches a model's files, or skips the test where there is no way to the hub. CI must have one."""
    from huggingface_hub import snapshot_download

    def fetch(name, patterns=("*.json", "*.safetensors")):
        try:
            snapshot_download(name, allow_patterns=list(patterns))
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
        return name

    return fetch


@pytest.fixture
def programs(monkeypatch, tmp_path):
    """Puts shell lines on the path, as programs. Each notes its calls in the file `calls`."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def install(**bodies):
        for name, body in bodies.items():
            write(f"bin/{name}", f'#!/bin/bash\necho "{name} $*" >>"{tmp_path}/calls"\n{body}\n').chmod(0o755)

    return install


@pytest.fixture
def queue(monkeypatch):
    """Flags for a stand-in queue, which leaves the file `submitted`."""
    write("bin/qsub", "#!/bin/sh\ncat >submitted; echo 42.head\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")
    return ["--scheduler=pbs", "--device=cpu"]
