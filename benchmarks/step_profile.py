"""Prints where the time of the bundled trainer's step goes. Its arguments are the entry point's."""

import collections
import re
import sys
import time

from torch.profiler import DeviceType, ProfilerActivity, profile

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.build import build_trainer

STEPS = 5
ROWS_SHOWN = 14
# The first pattern that a kernel's or an operator's name matches gives its part.
PARTS = {
    "attention": "flash|sdpa|fmha|attention",
    "matrix products": r"gemm|nvjet|cutlass|xmma|::mm|addmm|linear_pointwise|native_product",
    "optimizer and gradient norm": "(?i)adam|multi_tensor|foreach_norm|lpnorm|copy_.*sqrt",
    "softmax of the loss": "(?i)softmax",
    "other compiled code": "triton|Compiled",
    "the rest": "",
}


def seconds_per_step(trainer, steps):
    began = time.perf_counter()
    for _ in range(STEPS):
        trainer.forward_backward_optimize(next(steps), lr=1e-5).wait()
    trainer.model.context.counts_to_device([0]).item()  # It waits for the last update.
    return (time.perf_counter() - began) / STEPS


def print_profile(trainer, steps):
    seconds_per_step(trainer, steps)
    step_ms = 1000 * seconds_per_step(trainer, steps)
    on_gpu = trainer.model.context.on_gpu
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        seconds_per_step(trainer, steps)
    events = [event for event in profiler.key_averages() if (event.device_type == DeviceType.CUDA) == on_gpu]
    times = {
        one.key: (one.self_device_time_total if on_gpu else one.self_cpu_time_total) / STEPS / 1000 for one in events
    }
    parts = collections.Counter()
    for name, ms in times.items():
        parts[next(part for part, pattern in PARTS.items() if re.search(pattern, name))] += ms
    print(f"A step takes {step_ms:.1f} ms. Under the profiler, its parts add up to {parts.total():.1f} ms:")
    for name, ms in parts.most_common():
        print(f"{ms:8.1f} ms  {name}")
    print("The longest:")
    for name, ms in collections.Counter(times).most_common(ROWS_SHOWN):
        print(f"{ms:8.1f} ms  {name[:100]}")


def main():
    trainer = build_trainer(parse_trainer_args(sys.argv[1:]))
    steps = trainer.dataloader.steps(trainer.state)
    print_profile(trainer, steps)
    steps.close()


if __name__ == "__main__":
    main()
