"""A real Grid Engine and a real Kubernetes, which the scripts in tests/beds start."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.files import ROOT, write
from tests.support.namespaces import Bed


class ScriptBed(Bed):
    script = ""
    clients = ()

    def up(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"{self.script}-"))
        self.path = ROOT / "tests/beds" / self.script
        places = {"TOOLS": f"{sys.prefix}/beds/{self.script}", "VENV": sys.prefix, "CHECKOUT": str(ROOT)}
        # Its daemons would pass this process's variables on to the jobs.
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CUDA", "OMP"))}
        done = subprocess.run([self.path, "up", self.folder], env=kept | places, capture_output=True, text=True)
        log = self.folder / "log"
        assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")
        for name in self.clients:
            real = f'{self.programs_at}/{name} "$@"'
            # A job is inside already.
            is_outside = f'[ "$(readlink /proc/self/ns/pid)" = "{os.readlink("/proc/self/ns/pid")}" ]'
            wrapper = f"#!/bin/sh\n{is_outside} || exec {real}\nexec {self.path} in {self.folder} {real}\n"
            write(self.folder / "bin" / name, wrapper).chmod(0o755)
        self.variables = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}

    def call(self, *command, check=True, **options):
        command = [self.path, "in", self.folder, *map(str, command)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def down(self):
        subprocess.run([self.path, "down", self.folder], capture_output=True)
        shutil.rmtree(self.folder, ignore_errors=True)


class GridEngineBed(ScriptBed):
    script = "sge-bed"
    programs = ("apt-get", "nsenter")
    clients = ("qsub", "qstat", "qdel", "qrls", "qconf")
    programs_at = "/usr/bin"

    def jobs(self):
        return [line.split()[0] for line in self.call("qstat", "-u", "*").splitlines()[2:]]

    def cancel_all(self):
        for job in self.jobs():
            self.call("qdel", job, check=False)


class KubernetesBed(ScriptBed):
    script = "kube-bed"
    programs = ("apt-get", "micromamba", "nsenter", "openssl")
    clients = ("kubectl",)

    @property
    def programs_at(self):
        return self.folder / "k8s/bin"

    def jobs(self):
        """Those that hold a place on a node."""
        running = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
        return self.call("kubectl", "get", "pods", running, "--output=name").split()

    def cancel_all(self):
        self.call("kubectl", "uncordon", "n1")
        self.call("kubectl", "delete", "jobs", "--all")
        self.call("kubectl", "delete", "pods", "--all", "--grace-period=1")
