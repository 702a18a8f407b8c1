"""Every stored format, with the version that this fmlaunch writes. It reads that version and all earlier ones.

To change a format, raise its version here, teach its reader the old one, and add a fixture of the new one.
"""

from dataclasses import dataclass

from launcher.errors import InputError


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    checksum_since: int | None = None
    """From this version on, its JSON holds a checksum of itself."""
    may_lack_checksum: bool = False
    """If so, only one that is there is checked."""

    def check(self, stored_version: object, file: object) -> None:
        """Refuse what a later fmlaunch wrote, rather than misread it."""
        if not isinstance(stored_version, int) or stored_version > self.version:
            raise InputError(
                f"{file} has format {stored_version}; this fmlaunch reads {self.version} of a {self.name}.",
                "Upgrade fmlaunch.",
            )


# What outlasts a job.
RUN_RECORD = Format("run record", 1)
RUN_EVENTS = Format("run's events", 1)
TRAINER_EVENTS = Format("trainer's events", 1)
METRICS = Format("run's metrics", 1)
HEARTBEAT = Format("heartbeat", 1)
CHECKPOINT = Format("checkpoint", 3, checksum_since=2)
"""Version 3 has an index of its shards, and torch's own only if few ranks saved it; and its data's history."""
SCORE = Format("checkpoint's score", 1, checksum_since=1)
SOURCES = Format("run's sources", 1)
EXPORT = Format("export", 2, checksum_since=2)
JOB = Format("job", 1, checksum_since=1, may_lack_checksum=True)
"""Still version 1, since a container may have fmlaunch 0.1.0, which passes the checksum over."""
SUBMISSION = Format("submission", 1)
HOLD = Format("run's hold", 1)
SNAPSHOT = Format("snapshot of code", 1)
PACKAGES = Format("list of packages", 1)
TRACKER = Format("tracker's state", 1)
SWEEP = Format("sweep", 1)
SPEED = Format("run's choices for speed", 2, checksum_since=2)
MACHINE_TIMING = Format("machine's timing", 2, checksum_since=2)
TOKEN_CACHE = Format("token cache", 1)
"""The names and keys of its files. A new version is a new folder, so everything is tokenised again."""
TOKEN_SHARD = Format("token shard", 2, checksum_since=2)
ROW_INDEX = Format("row index", 2, checksum_since=2)
DATA_RULES = Format("run's data rules", 2)
"""Which files are read, and which tokens their records become. A correction that changes any token raises it."""
AUDIT = Format("audit of token shards", 2, checksum_since=2)

# What the processes of a live job tell each other.
LEASE = Format("lease", 1)
ATTEMPT_BOARD = Format("leader's announcement", 1)
NODE_REPORT = Format("node's report", 1)
PRESENCE = Format("node's presence", 1)
FAULT_SCHEDULE = Format("drill's schedule", 1)
DEALT_FAULT = Format("drill's fault", 1)
WAITING_RUN = Format("sweep's waiting run", 1)
LINK_TEST = Format("link test", 1)
