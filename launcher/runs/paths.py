"""The one owner of the names in a run's folders."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.config.settings import Settings

METRICS = "metrics.jsonl"
TRAINER_EVENTS = "trainer.jsonl"
INSPECT = "inspect.txt"
SPEED = "speed.json"
SOURCES = "sources.json"
FINAL = "final"


def logs_root(work_dir: str) -> str:
    return os.path.join(work_dir, "checkpoints", "logs")


@dataclass(frozen=True)
class RunPaths:
    work_dir: str
    run_id: str
    exp_group: str = ""

    @classmethod
    def of(cls, settings: Settings) -> "RunPaths":
        work_dir = os.path.expanduser(settings.entry.work_dir) or "."
        return cls(work_dir, settings.names.model_unique, settings.names.exp_group)

    @classmethod
    def around(cls, checkpoints: Path) -> "RunPaths":
        """Of the run that has this folder of checkpoints, if a launch chose that folder."""
        return cls(str(checkpoints.absolute().parent.parent), checkpoints.absolute().name)

    # The entry point gets these as text, in the wrapper's spelling.
    @property
    def save_arg(self) -> str:
        return os.path.join(self.work_dir, "checkpoints", self.run_id, "")

    @property
    def log_arg(self) -> str:
        return os.path.join(logs_root(self.work_dir), self.run_id)

    @property
    def tensorboard_arg(self) -> str:
        return os.path.join(self.work_dir, "tensorboard", "") + f"{self.exp_group}{self.run_id}/"

    @property
    def checkpoints(self) -> Path:
        return Path(self.save_arg)

    @cached_property
    def logs(self) -> Path:
        return Path(self.log_arg)

    @property
    def tensorboard(self) -> Path:
        return Path(self.tensorboard_arg)

    @property
    def final(self) -> Path:
        return self.checkpoints / FINAL

    @property
    def metrics(self) -> Path:
        return self.logs / METRICS

    @property
    def trainer_events(self) -> Path:
        return self.logs / TRAINER_EVENTS

    @property
    def record(self) -> Path:
        return self.logs / "run.json"

    @property
    def launches(self) -> Path:
        return self.logs / "launches"

    @property
    def events(self) -> Path:
        return self.logs / "events.jsonl"

    @property
    def submission(self) -> Path:
        return self.logs / "submission.json"

    @property
    def progress(self) -> Path:
        return self.logs / "progress.json"

    @property
    def job_log(self) -> Path:
        return self.logs / "job.log"

    @property
    def job_script(self) -> Path:
        return self.logs / "job.script"

    @property
    def job_script_checksum(self) -> Path:
        return self.logs / "job.script.sha256"

    @property
    def jobs(self) -> Path:
        """Each launch's frozen job, and the copies of its configs."""
        return self.logs / "jobs"

    @property
    def speed(self) -> Path:
        return self.logs / SPEED

    @property
    def sources(self) -> Path:
        return self.logs / SOURCES

    @property
    def flight_records(self) -> Path:
        return self.logs / "flight-recorder"

    @property
    def hold(self) -> Path:
        return self.logs / "hold.json"

    @property
    def successors(self) -> Path:
        """An empty file for each job that is held until this run has finished. Its name is `SCHEDULER-JOB`."""
        return self.logs / "successors"

    @property
    def snapshots(self) -> Path:
        """Shared by the work folder's runs."""
        return Path(self.work_dir, "snapshots")

    @property
    def control(self) -> Path:
        """What the nodes of a running job tell each other. Nothing in it outlasts the job in meaning."""
        return self.logs / "control"

    @property
    def stop_request(self) -> Path:
        return self.control / "stop"

    @property
    def outcome(self) -> Path:
        """What node 0 tells the job's script: `running`, `requeue`, or the exit status."""
        return self.control / "outcome"

    @property
    def exclusion(self) -> Path:
        """For the job's script: the hosts that a requeued job is to avoid, with commas."""
        return self.control / "exclude"

    @property
    def reserve(self) -> Path:
        return self.control / "reserve"

    @property
    def fault_schedule(self) -> Path:
        return self.control / "faults.json"

    @property
    def dealt_fault(self) -> Path:
        return self.control / "fault.json"

    @property
    def begun(self) -> Path:
        """Has the id of the last job whose script began, where the scheduler keeps no such record."""
        return self.control / "begun"

    @property
    def script_exit(self) -> Path:
        """The exit status of the job's script, which writes it itself."""
        return self.control / "exit"

    def tracker_state(self, tracker: str) -> Path:
        return self.logs / f"{tracker}.json"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def node_log(self, node: int) -> Path:
        return self.logs / f"node-{node}.log"

    def node_script_log(self, node: int) -> Path:
        """Where the scheduler does not gather it: the output of a node's `setup` lines and of its supervisor."""
        return self.logs / f"job-{node}.log" if node else self.job_log

    def absolute(self) -> "RunPaths":
        return RunPaths(os.path.abspath(self.work_dir), self.run_id, self.exp_group)
