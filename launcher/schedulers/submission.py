"""A plan for other machines, as the script that a dry run prints and a launch submits."""

import time
from dataclasses import asdict, dataclass

from launcher.errors import LaunchError
from launcher.launch.job import Job
from launcher.launch.plan import LaunchPlan
from launcher.launch.topology import ssh_hosts
from launcher.runs.events import Diagnosis
from launcher.runs.record import add_event, make_folders, record_launch
from launcher.schedulers.rendering import render, template_variables
from launcher.schedulers.ssh import ssh_command
from launcher.schedulers.states import QUEUES
from launcher.storage import Json, write_json, write_text

NODE_TEMPLATE = "node.sh.j2"


@dataclass(frozen=True)
class Submission:
    plan: LaunchPlan
    job: Job
    script: str
    node_script: str
    """What each node runs, under the schedulers whose own launcher passes on no environment."""

    @classmethod
    def of(cls, plan: LaunchPlan) -> "Submission":
        launch, job = plan.settings.launch, Job.freeze(plan)
        variables: Json = template_variables(plan, job) | {"attached": launch.scheduler == "local"}
        if launch.scheduler == "ssh":
            node_script = render(NODE_TEMPLATE, variables, launch.template)
            hosts = list(ssh_hosts(plan.settings))[: plan.nnodes]
            own = {"node_script": node_script, "hosts": hosts, "ssh": ssh_command(plan)}
            return cls(plan, job, render("ssh.sh.j2", variables | own), node_script)
        # Inside an allocation the scheduler is still `local`, and Slurm's script is simply run.
        queue = QUEUES["slurm" if launch.scheduler == "local" else launch.scheduler]
        variables |= queue.variables(plan, variables) | {"node_script": render(NODE_TEMPLATE, variables)}
        return cls(plan, job, render(queue.template, variables, launch.template), variables["node_script"])

    def record(self) -> None:
        plan = self.plan
        make_folders(plan.paths)
        record_launch(plan.paths, plan.requested, plan.to_json(self.script))
        write_text(plan.paths.job_script, self.script)
        for stale in (plan.paths.script_exit, plan.paths.submission):
            stale.unlink(missing_ok=True)
        add_event(plan.paths, "submitted", scheduler=plan.settings.launch.scheduler)

    def note_job(self, job_id: str) -> None:
        content = {"scheduler": self.plan.settings.launch.scheduler, "job": job_id, "time": time.time()}
        write_json(self.plan.paths.submission, content)

    def note_refusal(self, error: LaunchError) -> None:
        diagnosis = Diagnosis("scheduler", error.message, error.hint, retry=False)
        add_event(self.plan.paths, "ended", outcome="failed", diagnosis=asdict(diagnosis))

    def submit(self) -> str:
        launch = self.plan.settings.launch
        queue = QUEUES[launch.scheduler]
        if not launch.skip_checks:
            queue.check(self.plan, self.script)
        self.record()
        try:
            job_id = queue.submit(self.plan, self.script)
        except LaunchError as error:
            self.note_refusal(error)
            raise
        self.note_job(job_id)
        return job_id
