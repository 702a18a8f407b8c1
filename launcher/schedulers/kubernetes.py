"""Kubernetes: an Indexed Job, and the headless Service that gives its pods their names."""

import base64
import contextlib
import json
import logging
import os
import re
import signal
from collections.abc import Sequence

from launcher.config.launching import SchedulerSettings
from launcher.errors import EXIT_NO_LEADER, EXIT_STOPPED, EXIT_TIME_LIMIT, FailureKind, InputError, LaunchError
from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Diagnosis, RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import REQUEST_SETTINGS, BatchScheduler
from launcher.schedulers.commands import LOOK_FIRST, call
from launcher.schedulers.pods import pod_extras
from launcher.schedulers.rendering import Variables
from launcher.schedulers.variables import forwarded, named_by_user, with_trackers
from launcher.storage import JsonObject

logger = logging.getLogger(__name__)

LABEL = "app.kubernetes.io/managed-by=fmlaunch"
INSTANCE_LABEL = "app.kubernetes.io/instance"
# A DNS label has 63 characters. The rest is for a random suffix and a pod's index.
NAME_CHARS = 44
POD_SETTINGS = {"pod_env", "pod_secret", "pod_volume", "pod_resource", "pod_label", "pod_capability"}
ALWAYS_RETRIED = [EXIT_NO_LEADER, 128 + signal.SIGKILL, 128 + signal.SIGTERM]
SECRET_SUFFIX = "-forwarded"
CREATE = [
    "kubectl",
    "create",
    "--filename=-",
    '--output=jsonpath={.kind} {.metadata.namespace} {.metadata.name} {.metadata.uid}{"\\n"}',
]


class Kubernetes(BatchScheduler):
    """A job's id is `NAMESPACE/NAME`."""

    template = "kubernetes.yaml.j2"
    capabilities = Capabilities(
        settings=REQUEST_SETTINGS | POD_SETTINGS | {"image", "volume"},
        shares_files=False,
        restarts_nodes=True,
        ends_survivors=False,
        keeps_ended_jobs=True,
    )

    def warnings(self, settings: SchedulerSettings) -> list[str]:
        claim = settings.volume.partition(":")[0]
        return [] if claim else ["Without --volume, the run's checkpoints vanish with its pods."]

    def own_variables(self, plan: LaunchPlan, shared: Variables) -> Variables:
        request = plan.scheduler
        if not request.image:
            raise InputError("--scheduler kubernetes needs an image that has fmlaunch.", "Name it with --image.")
        claim, _, mount = request.volume.partition(":")
        label = re.sub(r"[^a-z0-9]+", "-", str(shared["job_name"]).lower())[:NAME_CHARS].rstrip("-")
        name = f"{label}-{os.urandom(3).hex()}"  # New each time, since a finished Job keeps its name.
        # The manifest is stored and printed, so what the user forwards goes into a Secret of the Job's own.
        secret = named_by_user(with_trackers(plan.settings), os.environ)
        plain = {
            variable: os.environ[variable] for variable in forwarded(request, os.environ) if variable not in secret
        }
        pod = pod_extras(request, 0 if plan.topology.devices.kind == "cpu" else plan.topology.nproc_per_node, plain)
        if secret:
            pod.env_secrets.append(name + SECRET_SUFFIX)
        return {
            "name": name,
            "claim": claim,
            "mount": mount or shared["directory"],
            "pod": pod,
            "retried_statuses": sorted([*ALWAYS_RETRIED, EXIT_STOPPED] if shared["requeue"] else ALWAYS_RETRIED),
        }

    def check(self, plan: LaunchPlan, script: str) -> None:
        call(["kubectl", "create", "--dry-run=server", "--filename=-"], script)

    def submit(self, plan: LaunchPlan, script: str) -> str:
        answer = call(CREATE, _secret_for(with_trackers(plan.settings), script) + script)
        made = [words for line in answer.splitlines() if len(words := line.split()) == 4]
        if not made:
            raise InputError(f"kubectl gave no job id: {answer.strip()[:200]!r}", LOOK_FIRST)
        kind, namespace, name, uid = next((words for words in made if words[0] == "Job"), made[-1])
        # Whatever removes the Job then removes these too.
        owner = {"metadata": {"ownerReferences": [{"apiVersion": "batch/v1", "kind": kind, "name": name, "uid": uid}]}}
        for other in (
            f"{words[0]}/{words[2]}" for words in made if words[0] in ("Service", "Secret") and kind == "Job"
        ):
            try:
                call(["kubectl", "patch", other, f"--namespace={namespace}", f"--patch={json.dumps(owner)}"])
            except LaunchError as error:
                logger.warning(f"{other} will outlast the Job. {error.message}")
        return f"{namespace}/{name}"

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        statuses = {}
        # One query per namespace, since few users may list them all.
        for namespace in {job.partition("/")[0] for job in job_ids}:
            jobs = [job for job in _listed("jobs", namespace) if f"{namespace}/{job['metadata']['name']}" in job_ids]
            pods = []
            if any(_status_of(job, []).state in (RunState.QUEUED, RunState.FAILED) for job in jobs):
                with contextlib.suppress(LaunchError):  # They only tell why.
                    pods = _listed("pods", namespace)
            for job in jobs:
                name = job["metadata"]["name"]
                own = [pod for pod in pods if pod["metadata"]["labels"].get(INSTANCE_LABEL) == name]
                statuses[f"{namespace}/{name}"] = _status_of(job, own)
        return statuses

    def cancel(self, job_id: str) -> None:
        namespace, _, name = job_id.partition("/")
        options = [f"--namespace={namespace}", "--ignore-not-found", "--wait=false"]
        call(["kubectl", "delete", *options, f"job/{name}", f"service/{name}"])

    def release_command(self, job_id: str) -> list[str]:
        namespace, _, name = job_id.partition("/")
        return ["kubectl", "patch", f"job/{name}", f"--namespace={namespace}", '--patch={"spec":{"suspend":false}}']


def _secret_for(request: SchedulerSettings, script: str) -> str:
    """A document to put before the manifest, if that refers to a Secret with the forwarded variables."""
    name = re.search(rf'secretRef: {{name: "([\w-]+{SECRET_SUFFIX})"}}', script)
    variables = named_by_user(request, os.environ)
    if not (name and variables):
        return ""
    metadata = {"name": name[1], "namespace": request.partition} if request.partition else {"name": name[1]}
    data = {variable: base64.b64encode(os.fsencode(os.environ[variable])).decode() for variable in variables}
    return f"---\napiVersion: v1\nkind: Secret\nmetadata: {json.dumps(metadata)}\ndata: {json.dumps(data)}\n---\n"


def _listed(kind: str, namespace: str) -> list[JsonObject]:
    command = ["kubectl", "get", kind, f"--namespace={namespace}", f"--selector={LABEL}", "--output=json"]
    return list(json.loads(call(command))["items"])


def _status_of(job: JsonObject, pods: list[JsonObject]) -> JobStatus:
    status = job.get("status", {})
    conditions = {one["type"]: one for one in status.get("conditions") or () if one["status"] == "True"}
    if "Complete" in conditions:
        return JobStatus(RunState.FINISHED)
    if failed := conditions.get("Failed"):
        return _failure(failed.get("message", ""), pods)
    if job["spec"].get("suspend"):
        return JobStatus(RunState.QUEUED, "suspended", is_held=True)
    present, wanted = status.get("ready", 0) + status.get("succeeded", 0), job["spec"]["parallelism"]
    if present >= wanted or "FailureTarget" in conditions:  # The last is a failed Job whose pods are still ending.
        return JobStatus(RunState.RUNNING)
    reason = next(filter(None, map(_why_waiting, pods)), "")
    return JobStatus(RunState.QUEUED, f"{present} of {wanted} pods run" + (f"; {reason}" if reason else ""))


def _failure(message: str, pods: list[JsonObject]) -> JobStatus:
    """`message` reads like `Container trainer for pod default/NAME failed with exit code 2 matching ...`."""
    found = re.search(r"pod \S+/(\S+) failed with exit code (\d+)", message)
    if found and int(found[2]) in (EXIT_STOPPED, EXIT_TIME_LIMIT):
        return JobStatus(RunState.STOPPED, "time limit" if int(found[2]) == EXIT_TIME_LIMIT else "evicted")
    if not found:
        return JobStatus(RunState.FAILED, message, failure=Diagnosis(FailureKind.SCHEDULER, f"{message}."))
    states = [state for pod in pods if pod["metadata"]["name"] == found[1] for state in _container_states(pod)]
    output = states[0].get("terminated", {}).get("message", "") if states else ""
    failure = Diagnosis(
        FailureKind.SCRIPT,
        f"its pod ended with status {found[2]}.",
        f"Check the image and the setup lines; `kubectl logs {found[1]}` has the pod's output.",
        host=found[1],
        frames=[line[:200] for line in output.splitlines()[-3:]],
    )
    return JobStatus(RunState.FAILED, failure=failure)


def _container_states(pod: JsonObject) -> list[JsonObject]:
    return [container.get("state", {}) for container in pod.get("status", {}).get("containerStatuses") or ()]


def _why_waiting(pod: JsonObject) -> str:
    conditions = pod.get("status", {}).get("conditions") or ()
    reasons = [one for one in conditions if one["type"] == "PodScheduled" and one["status"] == "False"]
    reasons += [state["waiting"] for state in _container_states(pod) if "waiting" in state]
    return ": ".join(filter(None, (reasons[0].get("reason"), reasons[0].get("message"))))[:300] if reasons else ""
