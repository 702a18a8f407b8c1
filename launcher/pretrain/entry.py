"""Starting and ending a worker process. It reports before the slow imports, so that it is watched from the start."""

import dataclasses
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from launcher import console, progress, retry
from launcher.config.job import COMPILER_CACHE
from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError, LaunchError
from launcher.hardware.host import describe_processor
from launcher.process import die_with_parent
from launcher.runs.events import Diagnosis
from launcher.runs.faults import FAULT_VARIABLE
from launcher.runs.paths import RunPaths
from launcher.runs.weather import Weather
from launcher.storage import digest

logger = logging.getLogger(__name__)

FILES_OF_A_RANK = 1024
SOCKETS_PER_PEER = 8
"""Twice what gloo's groups and the store take, which leaves room for NCCL's."""
MOST_COMPILE_THREADS = 32
"""torch's own limit."""


def main(args: list[str]) -> int:
    """`args` are the trainer's flags, or a tool's name and its request as JSON. Returns the exit status."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # transformers imports torchao if it is there, which then warns of kernels that we do not use.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in str(record.msg))
    if args and not args[0].startswith("-"):
        return reporting_errors(lambda: _run_tool(args))
    with retry.patiently():
        return reporting_errors(lambda: _train(args))


def reporting_errors(work: Callable[[], None]) -> int:
    """Returns the exit status, having told the supervisor of any error that has a plain cause."""
    console.attach(tag_levels=progress.CONTROL_VARIABLE in os.environ)
    if int(os.environ.get("RANK", 0)) != 0:
        # All ranks come to the same messages, so rank 0 speaks for them. An error may be one rank's alone.
        logging.getLogger("launcher").setLevel(logging.ERROR)
    try:
        work()
    except LaunchError as error:
        logger.error(str(error))
        progress.report(phase=progress.FAILED, error=dataclasses.asdict(Diagnosis.of(error)))
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run_tool(args: list[str]) -> None:
    from launcher.pretrain.tools.main import run_tool

    run_tool(args)


def _train(args: list[str]) -> None:
    die_with_parent()
    progress.report(phase=progress.STARTING)
    job = parse_trainer_args(args)
    if FAULT_VARIABLE in os.environ:
        Weather(Path(os.environ[FAULT_VARIABLE]), RunPaths.around(Path(job.paths.save)).work_dir).begin()
    _set_up_compiler(job.paths.cache_dir)
    _allow_many_sockets()
    if not (job.parallel.float8 or job.model.trust_remote_code):
        # Wherever torchao is installed, transformers imports it, which makes the start a fifth longer.
        sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]
    # The imports make millions of objects that never die; collecting among them costs a tenth of the start.
    gc.disable()
    from launcher.pretrain.build import build_trainer

    gc.freeze()
    gc.enable()

    trainer = build_trainer(job)
    if trainer:
        _stop_gracefully_on_ctrl_c()
        trainer.train()
    progress.report(phase=progress.DONE)
    # All is on disk. Tearing torch down takes a second, and can abort in gloo's destructors.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _allow_many_sockets() -> None:
    """gloo connects every pair of ranks, in two groups. The usual limit of 1,024 files is reached at 512 ranks."""
    limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = FILES_OF_A_RANK + SOCKETS_PER_PEER * (int(os.environ.get("WORLD_SIZE", 1)) - 1)
    if limit < wanted:  # Linux has no infinity for this limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, most), most))


def _set_up_compiler(cache_dir: str) -> None:
    # torch's cache does not tell processors apart. A graph that was compiled for AVX-512 gives wrong numbers with
    # AVX2, and a library that was built for one processor may crash on another.
    processor = digest([describe_processor("flags", "Features"), os.environ.get("ATEN_CPU_CAPABILITY")], 8)
    os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", "") + processor
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks > 1:  # Each would start a worker for every core.
        threads = max(1, min(MOST_COMPILE_THREADS, len(os.sched_getaffinity(0)) // local_ranks))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    if int(os.environ.get("WORLD_SIZE", 1)) > local_ranks:
        return  # torch's own folder is the node's. On NFS, nodes that compile at once crash with stale handles.
    # Importing torch's compiler would make the folder, and not try again after a fault.
    folder = os.environ.setdefault(
        "TORCHINDUCTOR_CACHE_DIR", os.path.abspath(os.path.join(cache_dir, COMPILER_CACHE, processor))
    )
    try:
        retry.retrying(lambda: os.makedirs(folder, exist_ok=True), f"create {folder}")
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}.", "Choose another --cache_dir.") from None


def _stop_gracefully_on_ctrl_c() -> None:
    """For a torchrun command that was pasted into a shell, where no supervisor turns Ctrl-C into a stop request."""
    if progress.CONTROL_VARIABLE not in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
        signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGUSR1))
