"""What a rank last reported through `launcher.progress`. Rank 0's is published as the run's progress.json."""

from pathlib import Path
from typing import Annotated, NewType

from pydantic import ConfigDict, PlainValidator, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from launcher import formats, progress
from launcher.runs.events import Alert, Diagnosis
from launcher.runs.paths import RunPaths
from launcher.shared_fs import changed_at
from launcher.storage import RecordFile
from launcher.strenum import StrEnum


class Phase(StrEnum):
    """Those that a supervisor knows. `launcher.progress` has them as text, since it may import nothing of ours."""

    STARTING = progress.STARTING
    PREPARING = progress.PREPARING
    COMPILING = progress.COMPILING
    TRAINING = progress.TRAINING
    EVALUATING = progress.EVALUATING
    SAVING = progress.SAVING
    DONE = progress.DONE
    FAILED = progress.FAILED


OwnPhase = NewType("OwnPhase", str)
"""Any other word of a script's. It is shown as it is, and has the allowance of `starting`."""


def _as_phase(reported: object) -> Phase | OwnPhase:
    """Also of what is no text, as after `report(step, loss)`: the rank is alive all the same."""
    try:
        return Phase(reported)
    except ValueError:
        return OwnPhase(str(reported))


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
    phase: Annotated[Phase | OwnPhase, PlainValidator(_as_phase)]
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


def last_sign_of_life(paths: RunPaths) -> float:
    """When the run last published a beat or a step, by the file system's clock. 0 if it never has."""
    return max(changed_at(paths.progress), changed_at(paths.metrics))


def beat_file(control: Path, local_rank: int) -> Path:
    """Where `launcher.progress` writes a rank's heartbeat, given the folder that its `CONTROL_VARIABLE` names."""
    return control / f"beat-{local_rank}"
