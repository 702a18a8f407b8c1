"""Every scheduler behind one face, for the tests that all of them have to pass."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from launcher.hardware.network import free_port
from tests.support import queue_program
from tests.support.files import write
from tests.support.namespaces import SshBed
from tests.support.processes import processes_of, wait_for
from tests.support.script_beds import GridEngineBed, KubernetesBed
from tests.support.slurm_bed import SlurmBed


class StandInBed:
    """PBS and LSF. A login shell has the function `module`."""

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        bed = cls()
        bed.folder = Path(tempfile.mkdtemp(prefix="queue-"))
        for name in queue_program.COMMANDS:
            command = f"{sys.executable} {queue_program.__file__} {bed.folder} {name}"
            write(bed.folder / "bin" / name, f'#!/bin/sh\nexec {command} "$@"\n').chmod(0o755)
        write(bed.folder / "home/.bash_profile", f'module() {{ export LOADED="$2"; }}\nPATH={bed.folder}/bin:$PATH\n')
        bed.variables = {"PATH": f"{bed.folder}/bin:{os.environ['PATH']}"}
        try:
            yield bed
        finally:
            shutil.rmtree(bed.folder, ignore_errors=True)

    def jobs(self):
        return [path.stem for path in self.folder.glob("*.json") if json.loads(path.read_text())["state"] != "ended"]

    def cancel_all(self):
        for job in self.jobs():
            (self.folder / f"{job}.cancel").touch()
            path = self.folder / f"{job}.json"
            path.write_text(path.read_text().replace('"state": "held"', '"state": "ended"'))
        for name in ("default-limit", "minute"):
            (self.folder / name).unlink(missing_ok=True)


BEDS = {
    "ssh": SshBed,
    "slurm": SlurmBed,
    "pbs": StandInBed,
    "lsf": StandInBed,
    "sge": GridEngineBed,
    "kubernetes": KubernetesBed,
}
NODE_NAMES = {
    "ssh": ["h1", "h2"],
    "slurm": ["node1", "node2"],
    "pbs": queue_program.HOSTS,
    "lsf": queue_program.HOSTS,
    "sge": ["h1", "h2"],
    "kubernetes": [],  # A pod is named after its Job.
}


@dataclass
class Cluster:
    name: str
    bed: object

    @property
    def nodes(self):
        return NODE_NAMES[self.name]

    @property
    def flags(self):
        """For a launch on two nodes that returns at once."""
        own = []
        if self.name == "ssh":
            own = [f"--ssh_config={self.bed.config}", "--hosts=h[1-2]", "--detach"]
        elif self.name in ("pbs", "lsf"):  # Their jobs share this machine's ports, also with those of other tests.
            own = [f"--master_port={free_port()}"]
        elif self.name == "kubernetes":
            own = ["--image=localhost/train:1", f"--volume=work:{self.bed.folder}/work"]
        return [f"--scheduler={self.name}", "--nnodes=2", "--device=cpu", *own]

    def jobs(self):
        return [] if self.name == "ssh" else self.bed.jobs()

    @contextlib.contextmanager
    def entered(self, monkeypatch):
        for name, value in self.bed.variables.items():
            monkeypatch.setenv(name, value)
        if self.name == "kubernetes":
            monkeypatch.chdir(tempfile.mkdtemp(dir=self.bed.folder / "work"))
        try:
            yield self
        finally:
            if self.name != "ssh":
                self.bed.cancel_all()


def supervisor_of_rank(rank, run="run"):
    """Found from its rank's process, since a node may count its processes in a way of its own."""
    worker = min(processes_of(run, rank), key=lambda process: len(process.parents()))
    _torchrun, _reaper, supervisor = worker.parents()[:3]
    return supervisor


def on(*names):
    """Each scheduler's tests go to one worker, which starts its bed once."""
    params = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize("cluster", params, indirect=True)


def status(fm, run="run"):
    return fm("status", run, "--json").json


def end_of(fm, run="run", seconds=120):
    return wait_for(lambda: (one := status(fm, run))["state"] not in ("queued", "running") and one, seconds, gap=0.5)


def launch(fm, *args):
    outcome = fm(*args)
    assert outcome.status == 0, outcome.err
    return outcome
