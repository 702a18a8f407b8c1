"""What a rank last reported through `launcher.progress`. Rank 0's is published as the run's progress.json."""

from typing import Annotated

from pydantic import ConfigDict, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from launcher import formats
from launcher.runs.events import Alert, Diagnosis
from launcher.storage import RecordFile


def _none_if_invalid(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


# Users' scripts report these. One that makes no sense must not hide the beat, or the rank would seem to hang.
LENIENT = WrapValidator(_none_if_invalid)


class Heartbeat(RecordFile):
    FORMAT = formats.HEARTBEAT
    model_config = ConfigDict(extra="allow")  # A script's own figures are published too.

    pid: int
    rank: int
    phase: str
    """One of those in `launcher.progress`, or a script's own word, which has the allowance of `starting`."""
    step: int
    time: float
    total: Annotated[int | float | None, LENIENT] = None
    loss: Annotated[float | None, LENIENT] = None
    tokens_per_s: Annotated[float | None, LENIENT] = None
    prepared: Annotated[float | None, LENIENT] = None
    """The share of the data that is tokenised."""
    stopped: Annotated[bool | None, LENIENT] = None
    """Whether the rank has agreed to stop before the end."""
    error: Annotated[Diagnosis | None, LENIENT] = None
    """The bundled entry point's own account of its failure."""
    alerts: Annotated[list[Alert] | None, LENIENT] = None
    """The bundled entry point's latest few."""
