"""What only real devices can show: the memory estimate against their peaks, and several ranks against one."""

from dataclasses import replace

from benchmarks import harness, training
from benchmarks.harness import steady_rate
from launcher.units import GIB

MEMORY_CASES = [
    {"compile": True},
    {},
    {"use_checkpoint": "full", "grad_accum": 2},
    {"batch_size": 16, "compile": True},  # An 80 GB card then has to recompute some blocks.
]


def memory_estimate(_options):
    work = replace(training.workload(), steps=3)
    work.write_documents([work.length] * 64)
    for flags in MEMORY_CASES:
        run_id = harness.new_run_id()
        done, _ = work.ours(model_unique=run_id, **flags)
        title = " ".join(harness.flag_words(flags)) or "The defaults"
        peaks = [line for line in harness.log_lines(run_id, "trainer.jsonl") if line["event"] == "memory"]
        for peak in peaks:
            share = peak["estimate"] / peak["peak"]
            figures = f"{peak['peak'] / GIB:.1f} GiB of tensors, {peak['reserved'] / GIB:.1f} reserved"
            verdict = "met" if abs(share - 1) <= 0.1 else "MISSED"
            print(f"{title}: the estimate is {share:.0%} of the peak; within a tenth, {verdict}; {figures}")
        if not peaks:
            print(f"{title}: it ran, but only a GPU reports its peak")
        print(*(f"  {line}" for line in done.err.splitlines() if "use_checkpoint auto" in line or "out of mem" in line))


def layouts(_options):
    ranks = harness.gpu_count() if harness.gpu_name() else 2
    if ranks < 2:
        print("Layouts: left out, since there is one GPU")
        return
    ranks = min(8, 2 ** (ranks.bit_length() - 1))
    work = replace(training.workload(), steps=10)
    work.write_full_rows()
    common = {"global_batch_size": ranks * work.batch_size, "lr": 1e-4}
    alone = work.ours(**common)[1]
    for flags in ({}, {"replicas": 2}, {"tp_size": 2}, {"cp_size": 2}):
        steps = work.ours(**common, n_gpus=ranks, **flags)[1]
        apart = max(abs(one["loss"] / other["loss"] - 1) for one, other in zip(steps, alone, strict=True))
        verdict = "met" if apart <= 0.01 else "MISSED"
        title = " ".join([f"{ranks} ranks", *harness.flag_words(flags)])
        speed = steady_rate(steps) / steady_rate(alone)
        print(f"{title}: losses within {apart:.2%} of one rank's; at most 1%, {verdict}; {speed:.2f} times its speed")
