"""Kubernetes: an Indexed Job, and the headless Service that gives its pods their names."""

import json
import os
import re
from collections.abc import Sequence

from launcher.errors import InputError
from launcher.launch.plan import LaunchPlan
from launcher.schedulers.base import JobState, Queue, call, job_id_in
from launcher.storage import Json

LABEL = "app.kubernetes.io/managed-by=fmlaunch"


class Kubernetes(Queue):
    template = "kubernetes.yaml.j2"

    def variables(self, plan: LaunchPlan, shared: Json) -> Json:
        launch = plan.settings.launch
        if not launch.image:
            raise InputError("--scheduler kubernetes needs an image that has fmlaunch.", "Name it with --image.")
        claim, _, mount = launch.volume.partition(":")
        if not claim:
            plan.warnings.append("Without --volume, the run's checkpoints vanish with its pods.")
        # A DNS label, with room for a pod's index; and new each time, since a finished Job keeps its name.
        name = re.sub(r"[^a-z0-9]+", "-", shared["job_name"].lower())[:44].rstrip("-") + f"-{os.urandom(3).hex()}"
        return {"name": name, "claim": claim, "mount": mount or shared["directory"]}

    def check(self, plan: LaunchPlan, script: str) -> None:
        call(["kubectl", "create", "--dry-run=server", "--filename=-"], script)

    def submit(self, plan: LaunchPlan, script: str) -> str:
        answer = call(
            [
                "kubectl",
                "create",
                "--filename=-",
                "--output=jsonpath={.metadata.namespace}/{.metadata.name} ",
            ],
            script,
        )
        return job_id_in(next(iter(answer.split()[-1:]), None), "kubectl", answer)

    def states(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        states = {}
        # One query a namespace, since few users may list them all.
        for namespace in {job.partition("/")[0] for job in job_ids}:
            listing = call(
                ["kubectl", "get", "jobs", f"--namespace={namespace}", f"--selector={LABEL}", "--output=json"]
            )
            for job in json.loads(listing)["items"]:
                status = job.get("status", {})
                ends = {one["type"] for one in status.get("conditions") or () if one["status"] == "True"}
                live = "running" if status.get("ready") else "queued"
                state = "finished" if "Complete" in ends else "failed" if "Failed" in ends else live
                states[f"{namespace}/{job['metadata']['name']}"] = JobState(state)
        return states

    def cancel(self, job_id: str) -> None:
        namespace, _, name = job_id.partition("/")
        call(
            [
                "kubectl",
                "delete",
                f"--namespace={namespace}",
                "--ignore-not-found",
                "--wait=false",
                f"job/{name}",
                f"service/{name}",
            ]
        )
