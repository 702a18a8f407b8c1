import pytest

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis
from launcher.schedulers.slurm import Slurm
from launcher.supervisor.diagnosis import RankStack, blame, blame_hang, read_failure
from launcher.supervisor.hooks import JobEnd

IGNORED_AT_EXIT = """
Exception ignored in: <finalize object at 0x7f6e06312e00; dead>
Traceback (most recent call last):
  File "weakref.py", line 590, in __call__
TypeError: 'NoneType' object is not callable
"""


def traceback(error):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    g()", "    ^^^", error]
    return "NCCL WARN an old warning\n" + "\n".join(f"[rank3]: {line}" for line in lines)


@pytest.mark.parametrize(
    ("tail", "status", "trained", "kind", "retry"),
    [
        (
            traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"),
            1,
            False,
            "gpu_memory",
            False,
        ),
        (traceback("torch.OutOfMemoryError: CUDA out of memory."), 1, True, "gpu_memory", True),
        (traceback("RuntimeError: DefaultCPUAllocator: can't allocate memory"), 1, False, "host_memory", False),
        (traceback("OSError: [Errno 28] No space left on device"), 1, True, "disk", False),
        (traceback("DistNetworkError: failed to listen. name: EADDRINUSE"), 1, False, "port", True),
        (traceback("torch.distributed.DistBackendError: NCCL error in: x.cpp"), 1, True, "network", True),
        ("Watchdog caught collective operation timeout\n" + "frame #1\n" * 9, -6, True, "network", True),
        (traceback("DistNetworkError: EADDRINUSE") + IGNORED_AT_EXIT, 1, False, "port", True),
        (traceback("ValueError: Loss is NaN"), 1, True, "non_finite", False),
        (traceback("ValueError: bad"), 1, True, "exception", True),
        (traceback("ValueError: bad") + "\ng1:7:7 [0] NCCL WARN Accept failed", 1, True, "exception", True),
        (traceback("DistBackendError: Cuda failure 802 'system not yet initialized'"), 1, False, "gpu_setup", False),
        ("NCCL WARN an old warning", -9, True, "killed", True),
        ("usage: train.py\ntrain.py: error: unrecognized arguments", 2, False, "exit", False),
    ],
)
def test_causes(tail, status, trained, kind, retry):
    diagnosis = read_failure(tail, status, trained)
    assert (diagnosis.kind, diagnosis.retry) == (kind, retry)
    assert diagnosis.hint


def test_slurms_log_tells_a_preemption_from_a_dead_node():
    preempted = "slurmstepd: error: *** JOB 7 ON g1 CANCELLED AT 12:00 DUE TO PREEMPTION ***\n"
    assert Slurm().read_job_log(preempted) == JobEnd(on_purpose=True)
    died = "srun: error: Node failure on g2\n*** JOB 7 CANCELLED DUE TO JOB REQUEUE ***\n"
    assert Slurm().read_job_log(died) == JobEnd(lost_host="g2")


def test_the_rank_that_died_is_blamed_and_not_those_that_noticed():
    noticed, died = (
        Diagnosis(FailureKind.NETWORK, "", rank=0, time=1),
        Diagnosis(FailureKind.KILLED, "", rank=5, time=2),
    )
    assert blame([noticed, died]) is died


def test_a_hang_with_all_ranks_in_one_collective_blames_none():
    stacks = [RankStack(rank, "h", "", ["torch/distributed/c10d.py"]) for rank in range(3)]
    assert blame_hang(stacks, 600).rank is None
    stacks[1] = RankStack(1, "h", "", ["torch/autograd/graph.py"])
    assert blame_hang(stacks, 600).rank == 1


def from_nccl(last_error, result="ncclUnhandledCudaError: Call to CUDA function failed."):
    opening = "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:3356, NCCL version 2.27.5"
    return traceback(opening) + "".join(f"\n[rank3]: {line}" for line in (result, "Last error:", last_error))


def from_watchdog(error):
    opening = f"  what():  [PG ID 0 PG GUID 0(default_pg) Rank 3] {'x' * 300} watchdog thread terminated with exception"
    frames = "frame #0: c10::Error::Error() + 0x98\n" * 60
    return f"terminate called after throwing an instance of 'c10::DistBackendError'\n{opening}: {error}\n{frames}"


@pytest.mark.parametrize(
    ("wrap", "line", "kind", "words", "retry"),
    [
        (from_nccl, "Cuda failure 2 'out of memory'", "gpu_memory", "GPU ran out", False),
        (from_nccl, "Failed to CUDA calloc 6291456 bytes", "gpu_memory", "GPU ran out", False),
        (from_nccl, "Failed to CUDA host alloc 4096 bytes", "host_memory", "pin", False),
        (
            from_nccl,
            "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
            "gpu_setup",
            "ulimit -l",
            False,
        ),
        (
            from_nccl,
            "Error: failed to extend /dev/shm/nccl-Ab3 to 9637892 bytes, error: No space left on device (28)",
            "gpu_setup",
            "/dev/shm",
            False,
        ),
        (
            from_nccl,
            "Error while creating shared memory segment /dev/shm/nccl-Ab3 (size 9637888)",
            "gpu_setup",
            "/dev/shm",
            False,
        ),
        (
            from_nccl,
            "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
            "gpu_setup",
            "set_device",
            False,
        ),
        (
            from_nccl,
            "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'",
            "gpu_setup",
            "driver",
            False,
        ),
        (from_nccl, "Bootstrap : no socket interface found", "gpu_setup", "NCCL_SOCKET_IFNAME", False),
        (from_nccl, "NET/IB: Got completion from peer 10.0.0.2<4321> with status=12", "network", "ibstat", True),
        (from_nccl, "Call to ibv_modify_qp failed with 110 Connection timed out", "network", "GID_INDEX", True),
        (from_nccl, "socketStartConnect: Connect to 10.0.0.2<4321> failed", "network", "lost contact", True),
        (from_watchdog, "CUDA error: an illegal memory access was encountered", "exception", "own CUDA kernels", True),
        (from_watchdog, "CUDA error: device-side assert triggered", "exception", "own CUDA kernels", True),
        (
            from_watchdog,
            "CUDA error: uncorrectable NVLink error detected during the execution",
            "gpu_fault",
            "hardware",
            True,
        ),
        (
            from_watchdog,
            "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
            "gpu_fault",
            "hardware",
            True,
        ),
    ],
)
def test_the_innermost_error_is_the_cause_and_is_quoted_and_blamed(wrap, line, kind, words, retry):
    diagnosis = read_failure(wrap(line), 1 if wrap is from_nccl else -6, trained=False)
    assert (diagnosis.kind, diagnosis.retry) == (kind, retry)
    assert words in diagnosis.cause + diagnosis.hint
    assert line in diagnosis.frames[0]
    victim = read_failure("Watchdog caught collective operation timeout", -6, trained=True)
    assert blame([victim, diagnosis]).cause == diagnosis.cause


@pytest.mark.parametrize(
    ("line", "end"),
    [
        ("srun: error: Node failure on g[01-02]", JobEnd(lost_host="g01")),
        ("srun: error: g7: task 0: Out Of Memory", JobEnd(lost_host="g7", out_of_memory=True)),
        ("srun: error: g7: tasks 0-1: Killed", JobEnd(lost_host="g7")),
    ],
)
def test_slurms_words_for_a_lost_node(line, end):
    assert Slurm().read_job_log(f"{line}\n") == end
