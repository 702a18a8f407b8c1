"""Two calls that give any training script hang detection and graceful stops under fmlaunch.

    from launcher import progress

    progress.report(step)          # after each step
    if progress.should_stop():     # on every rank, at the same step
        save_and_exit()

The module needs only the standard library, so it can be copied into another environment.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import signal
import sys
import threading
import time
from types import TracebackType
from typing import Any

CONTROL_VARIABLE = "FMLAUNCH_CONTROL_DIR"
METRICS_VARIABLE = "FMLAUNCH_METRICS_FILE"
STACK_SIGNAL = signal.SIGUSR2
STARTING, PREPARING, COMPILING, TRAINING = "starting", "preparing", "compiling", "training"
EVALUATING, SAVING, DONE, FAILED = "evaluating", "saving", "done", "failed"
_MIN_INTERVAL_S = 0.1
# These are fields of a heartbeat or of a line of metrics. A figure of such a name gets `_` after it.
_TAKEN_NAMES = ("pid", "rank", "time", "attempt", "format", "checksum", "stopped")

_beat: dict[str, Any] = {}
_signalled = False
_written_at = 0.0


def report(step: int | None = None, phase: str = TRAINING, **figures: Any) -> None:
    """Say that this rank is alive.

    `phase` picks the allowance for the silence that follows: `training`, `saving`, or `starting`,
    `preparing`, `compiling` and `evaluating`. `total` is the last step. Any other number that rank 0 gives, such as
    `loss=`, becomes a metric of the run.
    """
    global _written_at
    if not _beat:
        _install()
    urgent = phase != _beat["phase"] or "alerts" in figures
    keeps_metrics = bool(os.environ.get(METRICS_VARIABLE))
    if keeps_metrics:
        figures = {f"{name}_" if name in _TAKEN_NAMES else name: value for name, value in figures.items()}
    _beat.update(figures, phase=phase, step=_beat["step"] if step is None else int(step))
    if keeps_metrics and _beat["rank"] == 0:
        _add_metrics(figures)
    if urgent or time.monotonic() - _written_at >= _MIN_INTERVAL_S:
        _written_at = time.monotonic()
        _beat["time"] = time.time()
        if path := _control_file("beat"):
            # Losing a report must never end the training that it describes.
            with contextlib.suppress(OSError):
                _write(path, json.dumps(_beat, default=_as_number))


def should_stop() -> bool:
    """Whether to save and exit now. With torch.distributed it is a collective, so all ranks agree."""
    stop = stop_requested()
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        vote = torch.tensor([int(stop)], device="cuda" if torch.distributed.get_backend() == "nccl" else "cpu")
        torch.distributed.all_reduce(vote)
        stop = bool(vote.item())
    if stop:
        _beat["stopped"] = True
    return stop


def stop_requested() -> bool:
    """This rank's own view, for scripts that make their ranks agree in another way."""
    if not _beat:
        report(phase=STARTING)
    folder = os.environ.get(CONTROL_VARIABLE)
    return _signalled or bool(folder and os.path.exists(os.path.join(folder, "stop")))


def current_phase() -> str:
    return str(_beat.get("phase", STARTING))


def _as_number(value: Any) -> float | None:
    """Of a number, a NumPy scalar or a tensor with one element."""
    try:
        return None if isinstance(value, (str, bytes)) else float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _add_metrics(figures: dict[str, Any]) -> None:
    numbers = {name: _as_number(value) for name, value in figures.items() if name != "total"}
    numbers = {name: value for name, value in numbers.items() if value is not None}
    if numbers:
        with contextlib.suppress(OSError), open(os.environ[METRICS_VARIABLE], "a") as file:
            file.write(json.dumps({"step": _beat["step"], "time": time.time(), **numbers}) + "\n")


def _write(path: str, text: str) -> None:
    try:
        with open(f"{path}.tmp", "w") as file:
            file.write(text)
        os.replace(f"{path}.tmp", path)
    except OSError:  # On a full disk, the room that the last report has is all there is.
        with open(path, "r+") as file:
            file.write(text.ljust(os.fstat(file.fileno()).st_size))


def _control_file(kind: str) -> str | None:
    folder = os.environ.get(CONTROL_VARIABLE)
    return folder and os.path.join(folder, f"{kind}-{os.environ.get('LOCAL_RANK', 0)}")


def _install() -> None:
    _beat.update(pid=os.getpid(), rank=int(os.environ.get("RANK", 0)), phase="", step=0, time=0.0)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if not callable(signal.getsignal(number)):
                signal.signal(number, _note_signal)
    if path := _control_file("stack"):
        with contextlib.suppress(OSError):
            faulthandler.register(STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    earlier_hook = sys.excepthook

    def note_failure(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        earlier_hook(kind, error, trace)
        report(phase=FAILED)

    sys.excepthook = note_failure
    atexit.register(_farewell)


def _note_signal(number: int, _frame: object) -> None:
    global _signalled
    if os.getpid() != _beat["pid"] or (_beat["phase"] in (STARTING, PREPARING) and number == signal.SIGTERM):
        # A forked loader, or a rank with nothing to save yet.
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    _signalled = True


def _farewell() -> None:
    if os.getpid() == _beat["pid"] and _beat["phase"] != FAILED:
        report(phase=DONE)
