"""One life of torchrun on this node, watched until it ends."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from launcher import progress
from launcher.console import ProgressBar
from launcher.launch.plan import LaunchPlan
from launcher.process import adopt_orphans
from launcher.runs import stopping
from launcher.runs.events import Diagnosis
from launcher.runs.signals import StopWatch
from launcher.storage import Json, write_json
from launcher.supervisor import reaper as guardian
from launcher.supervisor.coordinator import HANG, Report
from launcher.supervisor.diagnosis import main_thread_frames, read_failure
from launcher.supervisor.faults import inject_fault
from launcher.supervisor.heartbeats import Heartbeats
from launcher.supervisor.output import Output

TICK_S = 0.1
PUBLISH_S = 2
LAST_WORDS_S = 1
NOTHING_TO_SAVE = {progress.STARTING, progress.PREPARING}


def run_attempt(plan: LaunchPlan, stop: StopWatch, abort_reason: Callable[[], str | None]) -> Report:
    # Heartbeats and raw output stay on the node, off the shared file system.
    with tempfile.TemporaryDirectory(prefix="fmlaunch-", ignore_cleanup_errors=True) as scratch:
        return _Attempt(plan, Path(scratch)).run(stop, abort_reason)


class _Attempt:
    def __init__(self, plan: LaunchPlan, scratch: Path) -> None:
        self.plan, self.scratch = plan, scratch
        self.bar = ProgressBar()
        self.output = Output(plan, scratch, self.bar.drawn)
        self.heartbeats = Heartbeats(scratch, plan.settings.launch)
        self.report = Report(plan.node_rank, socket.gethostname())
        self.casualties: dict[int, float] = {}
        self.stop_deadline: float | None = None
        self.published = 0.0
        self.trained = False

    def run(self, stop: StopWatch, abort_reason: Callable[[], str | None]) -> Report:
        adopt_orphans()
        read_end, lifeline = os.pipe()
        process = self._start(read_end)
        os.close(read_end)
        try:
            while (status := process.poll()) is None and self._may_go_on(process, stop.poll(), abort_reason()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TICK_S)
        finally:
            with contextlib.suppress(BrokenPipeError):
                os.write(lifeline, guardian.DISMISSED)
            os.close(lifeline)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(12)
            guardian.kill_descendants(self._is_ours)  # In case it was the guardian that died.
            self.heartbeats.refresh()
            self.output.close()
            self._show(last=True)
            self.bar.close()
        beats = self.heartbeats.beats.values()
        self.report.clean = status == 0
        self.report.stopped = any(beat.get("stopped") for beat in beats) or (not beats and bool(self.stop_deadline))
        self.report.step = max((beat["step"] for beat in beats), default=0)
        if not self.report.clean:
            self.report.failures = [asdict(failure) for failure in self._failures(status)]
        return self.report

    def _start(self, pipe: int) -> "subprocess.Popen[bytes]":
        plan, ignored = self.plan, ""
        env = os.environ | plan.env | self.output.variables | {progress.CONTROL_VARIABLE: str(self.scratch)}
        # Slurm sends TERM to torchrun too, which would kill the ranks 30 s into their save.
        env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(round(plan.settings.launch.save_timeout)))
        if plan.settings.bundled:
            env["PET_SIGNALS_TO_HANDLE"], ignored = "SIGQUIT", "SIGUSR1,SIGTERM"
        # -c, so that neither this package's folder nor the working directory shadows a module.
        code = f"import runpy, sys; sys.path.pop(0); runpy.run_path({guardian.__file__!r}, run_name='__main__')"
        with self.output.torchrun_path.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-c", code, str(pipe), str(self.scratch), ignored, *plan.command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[pipe],
                start_new_session=True,
            )

    def _may_go_on(self, process: "subprocess.Popen[bytes]", stop_reason: str, abort: str | None) -> bool:
        self.output.pump()
        self.heartbeats.refresh()
        self._show()
        if self.plan.settings.launch.allow_faults:
            inject_fault(self.plan, self.heartbeats)
        if casualties := self.heartbeats.casualties():
            self.casualties = dict.fromkeys(casualties, time.time())
            self._await_last_words(process)
            return False
        self.report.silence = self.heartbeats.silence()
        if self.report.silence or abort == HANG:
            self._collect_stacks()
            return False
        return not abort and (not stop_reason or self._pass_on_stop(stop_reason))

    def _pass_on_stop(self, reason: str) -> bool:
        """Whether there is anything to wait for."""
        phases, launch = self.heartbeats.phases(), self.plan.settings.launch
        if reason == stopping.NOW or (phases <= NOTHING_TO_SAVE and (phases or self.plan.settings.bundled)):
            return False
        if self.stop_deadline is None:
            (self.scratch / "stop").touch()
            # Ranks that report are watched for hangs, and may take as long as their save does.
            self.stop_deadline = time.monotonic() + (float("inf") if phases else launch.stop_grace)
            if not phases:
                number = {"USR1": signal.SIGUSR1, "INT": signal.SIGINT}.get(reason, signal.SIGTERM)
                return self._signal_workers(number)
        return time.monotonic() < self.stop_deadline

    def _is_ours(self, process: psutil.Process) -> bool:
        return self._variable(process, progress.CONTROL_VARIABLE) == str(self.scratch)

    @staticmethod
    def _variable(process: psutil.Process | None, name: str) -> str | None:
        with contextlib.suppress(psutil.Error):
            return process.environ().get(name) if process else None
        return None

    def _signal_workers(self, number: int) -> bool:
        """Directly: torchrun would die of USR1, and follows any other signal with a kill. False if none run."""
        sent = False
        for process in filter(self._is_ours, psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                marks = [self._variable(one, "TORCHELASTIC_ERROR_FILE") for one in (process, process.parent())]
                if marks[0] is not None and marks[0] != marks[1]:
                    process.send_signal(number)
                    sent = True
        return sent

    def _await_last_words(self, process: "subprocess.Popen[bytes]") -> None:
        """Only torchrun knows how a rank died, and it says so once the others are gone."""
        if all(self.heartbeats.beats[rank]["phase"] == progress.FAILED for rank in self.casualties):
            return
        time.sleep(TICK_S)
        self._signal_workers(signal.SIGKILL)
        deadline = time.monotonic() + LAST_WORDS_S
        while time.monotonic() < deadline and process.poll() is None and not self._exit_statuses():
            time.sleep(0.02)
            self.output.pump()

    def _exit_statuses(self) -> dict[int, int]:
        found = re.findall(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", "\n".join(self.output.torchrun.tail))
        return {int(local_rank): int(status) for status, local_rank in found}

    def _collect_stacks(self) -> None:
        for local_rank, dump in self.heartbeats.dump_stacks().items():
            place = self._place(local_rank)
            with contextlib.suppress(OSError), open(place["log"], "a") as log:
                log.write(f"No progress. Python stacks of rank {place['rank']}:\n{dump or 'no answer'}\n")
            self.report.stacks.append(place | {"frames": main_thread_frames(dump)[:6]})

    def _place(self, local_rank: int) -> Json:
        position = self.output.rank_of(local_rank)
        rank = self.heartbeats.beats.get(local_rank, {}).get("rank", position)
        return {"rank": rank, "host": self.report.host, "log": str(self.plan.paths.rank_log(position))}

    def _failures(self, status: int | None) -> list[Diagnosis]:
        beats, statuses = self.heartbeats.beats, self._exit_statuses()
        raised = {rank for rank, beat in beats.items() if beat["phase"] == progress.FAILED}
        failures = []
        for local_rank in sorted(raised | (self.casualties.keys() or statuses.keys())):
            beat = beats.get(local_rank, {})
            if "error" in beat:  # The bundled entry point's own account.
                failure = Diagnosis(**beat["error"])
            else:
                failure = read_failure(self.output.stderr_tail(local_rank), statuses.get(local_rank), self.trained)
            failures.append(replace(failure, **self._place(local_rank), time=beat.get("time", time.time())))
        if status is not None and (not statuses and not raised and (status > 128 or not failures)):
            failure = read_failure(
                "\n".join(self.output.torchrun.tail), 128 - status if status > 128 else status, False
            )
            log = str(self.plan.paths.node_log(self.plan.node_rank))
            return [replace(failure, cause=f"torchrun: {failure.cause}", host=self.report.host, log=log)]
        return failures

    def _show(self, last: bool = False) -> None:
        beat = self.heartbeats.beats.get(0)
        if not beat:
            return
        self.trained = self.trained or beat["phase"] == progress.TRAINING
        if beat["phase"] == progress.PREPARING:
            self.bar.show("preparing data", beat.get("prepared", 0), 1)
        elif not last:
            figures = [f"step {beat['step']}" + f"/{beat.get('total')}" * bool(beat.get("total"))]
            figures += [f"loss {beat['loss']:.3f}"] if beat.get("loss") is not None else []
            figures += [f"{beat['tokens_per_s']:,.0f} tokens/s"] if beat.get("tokens_per_s") else []
            self.bar.show(beat["phase"], beat["step"], beat.get("total"), "  ".join(figures))
        if self.plan.node_rank == 0 and (last or time.monotonic() - self.published > PUBLISH_S):
            self.published = time.monotonic()
            with contextlib.suppress(OSError):
                write_json(self.plan.paths.progress, beat, durable=False)
