"""What the `pod_` settings add to each pod."""

import re
from dataclasses import dataclass, field

from launcher.config.launching import SchedulerSettings
from launcher.errors import InputError, shorten
from launcher.storage import JsonObject


@dataclass
class PodExtras:
    """In the manifest's own terms."""

    env: dict[str, str]
    labels: dict[str, str]
    limits: dict[str, str | int]
    """A resource with only a limit is requested in that amount."""
    env_secrets: list[str] = field(default_factory=list)
    volumes: list[JsonObject] = field(default_factory=list)
    mounts: list[JsonObject] = field(default_factory=list)

    def mount(self, source: JsonObject, path: str, read_only: bool) -> None:
        # A pod that names one claim in two volumes never starts.
        volume = next((one for one in self.volumes if source.items() <= one.items()), None)
        if not volume:
            volume = {"name": f"extra-{len(self.volumes)}", **source}
            self.volumes.append(volume)
        self.mounts.append({"name": volume["name"], "mountPath": path, "readOnly": read_only})


def pod_extras(settings: SchedulerSettings, gpus: int, forwarded: dict[str, str]) -> PodExtras:
    pod = PodExtras(
        env=forwarded | _pairs("pod_env", settings.pod_env, "HF_HOME=/work/hub"),
        labels=_pairs("pod_label", settings.pod_label, "kueue.x-k8s.io/queue-name=research"),
        limits={"nvidia.com/gpu": gpus} if gpus else {},
    )
    pod.limits.update(_pairs("pod_resource", settings.pod_resource, "rdma/ib=1"))
    for text in settings.pod_secret:
        name, path = _parts("pod_secret", text, r"([\w.-]+)(?::(/.*))?", "NAME or NAME:/path")
        if path:
            pod.mount({"secret": {"secretName": name}}, path, read_only=True)
        else:
            pod.env_secrets.append(name)
    for text in settings.pod_volume:
        name, path, mode = _parts("pod_volume", text, r"([\w.-]+):(/[^:]*)(?::(ro|rw))?", "NAME:/path or NAME:/path:ro")
        if name == settings.volume.partition(":")[0]:
            pod.mounts.append({"name": "work", "mountPath": path, "readOnly": mode == "ro"})
        else:
            pod.mount({"persistentVolumeClaim": {"claimName": name}}, path, read_only=mode == "ro")
    return pod


def _pairs(key: str, texts: tuple[str, ...], example: str) -> dict[str, str]:
    pairs = [_parts(key, text, r"([\w./-]+)=(.*)", example) for text in texts]
    return {pair[0]: pair[1] for pair in pairs}


def _parts(key: str, text: str, pattern: str, example: str) -> tuple[str, ...]:
    match = re.fullmatch(pattern, text, re.DOTALL)
    if not match:
        raise InputError(f"{key} cannot be {shorten(text)}.", f"It reads like {example}.")
    return match.groups("")
