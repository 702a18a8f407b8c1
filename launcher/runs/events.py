"""How an attempt ended, as the run's events record it."""

from dataclasses import dataclass, field

from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, LaunchError


@dataclass
class Diagnosis:
    kind: str
    cause: str
    hint: str = ""
    rank: int | None = None
    host: str = ""
    log: str = ""
    frames: list[str] = field(default_factory=list)
    retry: bool = True
    time: float = 0.0

    @classmethod
    def of(cls, error: LaunchError) -> "Diagnosis":
        return cls(error.kind, error.message, error.hint, retry=error.retryable)

    def describe(self) -> str:
        who = f"Rank {self.rank}" if self.rank is not None else "The job"
        lines = [f"{who}{f' on {self.host}' if self.host else ''} failed: {self.cause}"]
        lines += [f"    {frame}" for frame in self.frames]
        lines += [f"  {label}: {text}" for label, text in (("Log", self.log), ("Try", self.hint)) if text]
        return "\n".join(lines)


def exit_status(outcome: str, diagnosis: Diagnosis | None) -> int:
    if diagnosis and diagnosis.kind == "input":
        return EXIT_BAD_INPUT
    return {"finished": 0, "stopped": EXIT_STOPPED}.get(outcome, EXIT_FAILED)
