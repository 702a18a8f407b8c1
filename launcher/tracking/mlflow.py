"""MLflow, through its own client. Where the server is, and how to log in, are its environment variables'."""

import itertools
import os
import re
from collections.abc import Sequence

from launcher.config.fields import SettingValue
from launcher.config.secrets import without_logins
from launcher.config.values import as_text
from launcher.runs.events import RunState
from launcher.runs.points import Point
from launcher.tracking.base import DEFAULT_PROJECT, TrackedRun
from launcher.tracking.state import TrackerState

IDENTITY_TAG = "fmlaunch.identity"
# The limits of one request, and of a value.
MOST_METRICS, MOST_PARAMS, LONGEST_NAME, LONGEST_VALUE = 1000, 100, 250, 5000
STATUSES = {RunState.FINISHED: "FINISHED", RunState.STOPPED: "KILLED", RunState.QUEUED: "SCHEDULED"}
# By itself the client would try for minutes. The sender tries again anyway.
CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MlflowConnection:
    can_forget = False

    def __init__(self, run: TrackedRun, state: TrackerState) -> None:
        for name, value in CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        self._client = client = MlflowClient()
        experiment = self._experiment()
        # By a tag rather than by a stored id: the answer to the request that created it may have been lost.
        found = client.search_runs([experiment], f"tags.`{IDENTITY_TAG}` = '{run.identity}'", max_results=1)
        tags = {IDENTITY_TAG: run.identity} | ({"group": run.group} if run.group else {})
        remote = found[0] if found else client.create_run(experiment, tags=tags, run_name=run.paths.run_id)
        client.update_run(remote.info.run_id, status="RUNNING")
        self.remote_id: str = remote.info.run_id
        self.place = (
            f"{without_logins(client.tracking_uri).rstrip('/')}/#/experiments/{experiment}/runs/{self.remote_id}"
        )
        self.offset = state.offset if state.remote_id == self.remote_id else 0
        self._params: dict[str, str] = dict(remote.data.params)
        self._tags: dict[str, str] = dict(remote.data.tags)

    def send_settings(self, settings: dict[str, SettingValue]) -> None:
        """A parameter can never change, so a later value becomes the tag `changed.KEY`."""
        from mlflow.entities import Param

        texts = {key: as_text(value)[:LONGEST_VALUE] for key, value in settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in self._params]
        for first in range(0, len(new), MOST_PARAMS):
            self._client.log_batch(self.remote_id, params=new[first : first + MOST_PARAMS], synchronous=True)
        self._params = texts | self._params
        for key, text in texts.items():
            if text != self._tags.get(f"changed.{key}", self._params[key]):
                self._client.set_tag(self.remote_id, f"changed.{key}", text, synchronous=True)
                self._tags[f"changed.{key}"] = text

    def send(self, points: Sequence[Point]) -> None:
        """With each line's own time, so that the server takes one that is sent twice for the same."""
        from mlflow.entities import Metric

        metrics = (
            Metric(_metric_name(name), float(value), int(point.time * 1000), point.step)
            for point in points
            for name, value in point.numbers.items()
        )
        while batch := list(itertools.islice(metrics, MOST_METRICS)):
            self._client.log_batch(self.remote_id, metrics=batch, synchronous=True)

    def close(self, state: RunState) -> None:
        if state is not RunState.RUNNING:
            self._client.set_terminated(self.remote_id, STATUSES.get(state, "FAILED"))

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _metric_name(name: str) -> str:
    """The server takes few signs, and no name that could be a path to elsewhere. One such would fail a whole batch."""
    parts = (re.sub(r"[^\w .:-]|^\.+", "_", part) or "_" for part in name[:LONGEST_NAME].split("/"))
    return "/".join(parts)[:LONGEST_NAME].rstrip("/")
