"""A private Slurm of two nodes with four fake GPUs each, on loopback in a network namespace of its own."""

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from tests.support.files import write
from tests.support.namespaces import Bed
from tests.support.processes import wait_for

NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
CLIENTS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun", "salloc")
CONFIG = """\
ClusterName=bed
SlurmctldHost=ctl(127.0.0.10)
SlurmUser=root
SlurmdUser=root
AuthInfo=socket={dir}/munge.sock,cred_expire=5
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
PlugStackConfig=/dev/null
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeAddr=127.0.0.11 Port=6821 CPUs=8 RealMemory=8000 Gres=gpu:fake:4
NodeName=node2 NodeAddr=127.0.0.12 Port=6822 CPUs=8 RealMemory=8000 Gres=gpu:fake:4
PartitionName=gpu Nodes=ALL Default=YES MaxTime=1-00:00:00 State=UP GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
PartitionName=single Nodes=ALL MaxNodes=1 State=UP
"""


class SlurmBed(Bed):
    programs = ("munged", "slurmctld", "slurmd", *CLIENTS)

    def up(self):
        # Short, since it holds Unix sockets.
        folder = self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.namespace = self.add_namespace("slurm")
        # Slurm resolves nothing while 127.0.0.1 is the only address.
        self.ip(self.namespace, "addr", "add", "127.0.0.2/8", "dev", "lo")
        config = write(folder / "slurm.conf", CONFIG.format(dir=folder))
        write(folder / "gres.conf", f"Name=gpu Type=fake File={folder}/gpu[0-3]\n")
        for index in range(4):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        write(folder / "munge.key", os.urandom(128)).chmod(0o600)
        # The clients that fmlaunch finds on PATH step into the namespace first.
        for name in CLIENTS:
            self.wrap(name, self.namespace)
        self.variables = {"SLURM_CONF": str(config), "PATH": f"{folder}/bin:{os.environ['PATH']}"}

        names = {"ctl": "127.0.0.10", **NODES}
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(
            "ctl", self.namespace, names, "munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files
        )
        wait_for((folder / "munge.sock").exists, 10)
        self.start("ctl", self.namespace, names, "slurmctld", "-D", "-c", "-f", config)
        wait_for(lambda: "UP" in self.call("scontrol", "ping", check=False), 20)
        for node in NODES:
            (folder / node).mkdir()
            self.start(node, self.namespace, names, "slurmd", "-D", "-c", "-N", node, "-f", config)
        wait_for(lambda: self.call("sinfo", "-hN", "-pgpu", "-o%t").split() == ["idle"] * len(NODES), 30)

    def call(self, *command, check=True, **options):
        command = [str(self.folder / "bin" / command[0]), *map(str, command[1:])]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | self.variables, timeout=200, **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def jobs(self):
        return self.call("squeue", "-ho%F").split()

    def cancel_all(self):
        if jobs := self.jobs():
            self.call("scancel", *jobs, check=False)
            wait_for(lambda: not self.call("squeue", "-ho%F"), 40)

    def down(self):
        super().down()
        shutil.rmtree(self.folder)
