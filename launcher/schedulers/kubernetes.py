"""Kubernetes: an Indexed Job, and the headless Service that gives its pods their names."""

import json
import os
import re
from collections.abc import Sequence

from launcher.config.launching import SchedulerSettings
from launcher.errors import InputError
from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import REQUEST_SETTINGS, BatchScheduler
from launcher.schedulers.commands import call, job_id_in
from launcher.schedulers.rendering import Variables
from launcher.storage import JsonObject

LABEL = "app.kubernetes.io/managed-by=fmlaunch"
# A DNS label has 63 characters. The rest is for a random suffix and a pod's index.
NAME_CHARS = 44


class Kubernetes(BatchScheduler):
    """A job's id is `NAMESPACE/NAME`."""

    template = "kubernetes.yaml.j2"
    capabilities = Capabilities(
        settings=REQUEST_SETTINGS | {"image", "volume"},
        shares_files=False,
        restarts_nodes=True,
        keeps_ended_jobs=True,
    )

    def warnings(self, settings: SchedulerSettings) -> list[str]:
        claim = settings.volume.partition(":")[0]
        return [] if claim else ["Without --volume, the run's checkpoints vanish with its pods."]

    def own_variables(self, plan: LaunchPlan, shared: Variables) -> Variables:
        if not plan.scheduler.image:
            raise InputError("--scheduler kubernetes needs an image that has fmlaunch.", "Name it with --image.")
        claim, _, mount = plan.scheduler.volume.partition(":")
        label = re.sub(r"[^a-z0-9]+", "-", str(shared["job_name"]).lower())[:NAME_CHARS].rstrip("-")
        # New each time, since a finished Job keeps its name.
        return {"name": f"{label}-{os.urandom(3).hex()}", "claim": claim, "mount": mount or shared["directory"]}

    def check(self, plan: LaunchPlan, script: str) -> None:
        call(["kubectl", "create", "--dry-run=server", "--filename=-"], script)

    def submit(self, plan: LaunchPlan, script: str) -> str:
        output = "--output=jsonpath={.metadata.namespace}/{.metadata.name} "
        return job_id_in(call(["kubectl", "create", "--filename=-", output], script), r"(\S+)\s*\Z", "kubectl")

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        statuses = {}
        # One query per namespace, since few users may list them all.
        for namespace in {job.partition("/")[0] for job in job_ids}:
            command = ["kubectl", "get", "jobs", f"--namespace={namespace}", f"--selector={LABEL}", "--output=json"]
            for job in json.loads(call(command))["items"]:
                statuses[f"{namespace}/{job['metadata']['name']}"] = JobStatus(_state_of(job.get("status", {})))
        return statuses

    def cancel(self, job_id: str) -> None:
        namespace, _, name = job_id.partition("/")
        options = [f"--namespace={namespace}", "--ignore-not-found", "--wait=false"]
        call(["kubectl", "delete", *options, f"job/{name}", f"service/{name}"])


def _state_of(status: JsonObject) -> RunState:
    conditions = {one["type"] for one in status.get("conditions") or () if one["status"] == "True"}
    if "Complete" in conditions:
        return RunState.FINISHED
    if "Failed" in conditions:
        return RunState.FAILED
    return RunState.RUNNING if status.get("ready") else RunState.QUEUED
