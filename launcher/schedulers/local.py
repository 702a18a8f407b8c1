"""This machine: alone, as one of several nodes that were started by other means, or at the head of an allocation."""

import subprocess
import time

from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.job_files import store_script
from launcher.runs.record import make_folders
from launcher.runs.stop import StopMonitor
from launcher.schedulers.direct import DirectScheduler, new_job_name
from launcher.supervisor.hooks import JobContext, JobEnd


class Local(DirectScheduler):
    """What a dry run does not need is imported where it is used."""

    capabilities = Capabilities(starts_nodes=False, queues=False)

    def script(self, plan: LaunchPlan) -> str | None:
        """Inside a Slurm allocation of several nodes, Slurm's job script is simply run, and starts them with srun."""
        if not plan.topology.is_remote:
            return None
        from launcher.schedulers.slurm import Slurm

        return Slurm().script(plan)

    def run(self, plan: LaunchPlan) -> int:
        from launcher.supervisor.supervise import supervise

        script = self.script(plan)
        if script:
            return _run_script(plan, script)
        allocation = plan.topology.nodes.allocation
        if allocation and allocation.start:
            # A requeued job takes over from its earlier life; a second launch within one life does not.
            return supervise(plan, JobContext(self, allocation.job_id, allocation.start))
        return supervise(plan, JobContext(self, new_job_name()))

    def read_job_log(self, text: str) -> JobEnd:
        """srun may have written to it."""
        from launcher.schedulers.slurm import Slurm

        return Slurm().read_job_log(text)


def _run_script(plan: LaunchPlan, script: str) -> int:
    make_folders(plan.paths)
    store_script(plan.paths, script)
    stop = StopMonitor(plan.paths)
    with stop.catching_signals():
        process = subprocess.Popen(["bash", plan.paths.job_script], stdin=subprocess.DEVNULL, start_new_session=True)
        while process.poll() is None:
            stop.poll()  # Passes signals on to the nodes.
            time.sleep(0.1)
    return process.returncode
