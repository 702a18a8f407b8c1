import pytest

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis
from launcher.schedulers.slurm import Slurm
from launcher.supervisor.diagnosis import RankStack, blame, blame_hang, read_failure
from launcher.supervisor.hooks import JobEnd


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
        (traceback("ValueError: Loss is NaN"), 1, True, "non_finite", False),
        (traceback("ValueError: bad"), 1, True, "exception", True),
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
