"""What can be told before a launch about its trackers."""

import importlib.util

from launcher.config.secrets import TRACKER_KEY
from launcher.config.settings import Layer, Settings
from launcher.errors import InputError
from launcher.launch.findings import Findings

CLIENTS = {"wandb": "wandb", "mlflow": "mlflow-skinny"}
STORED_TEXTS = ("setup", "pod_env", "directives", "container")


def missing_client(tracker: str) -> InputError | None:
    spec = importlib.util.find_spec(tracker)
    if spec and spec.origin:  # W&B's own folder in the working directory would pass for a package with none.
        return None
    return InputError(
        f"report_to {tracker} needs its client.", f"Install the {tracker} extra: pip install {CLIENTS[tracker]}"
    )


def check_trackers(settings: Settings, is_on_a_node: bool, findings: Findings) -> None:
    """A missing client stops only a launch that has the flag: not a job that has waited, nor an older config."""
    for error in filter(None, map(missing_client, settings.tracking.trackers)):
        if settings.layer("report_to") >= Layer.FLAGS and not is_on_a_node:
            findings.block(error)
        else:
            findings.warn(f"{error.message} {error.hint}; `fmlaunch sync` sends later.", about_this_node=True)
    for key in STORED_TEXTS:
        value = settings[key].value
        if TRACKER_KEY.search("\n".join(map(str, value)) if isinstance(value, tuple) else str(value)):
            hint = "Export it before the launch, or read it from a file, as in WANDB_API_KEY=$(cat ~/key)."
            error = InputError(f"{key} holds a tracker's key, and would be stored in the run's folder.", hint)
            if settings.tracking.trackers:
                findings.block(error, certain=True)
            else:  # Such a launch has always worked.
                findings.warn(f"{error.message} {hint}")
