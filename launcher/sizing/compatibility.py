"""Settings for speed that do not go with a device or with each other. The launcher and the trainer both ask."""

import importlib.util

from launcher.config.training import ParallelSettings, Precision
from launcher.errors import InputError

OLDEST_FLOAT8_GPU = (8, 9)
"""Ada's compute capability."""


def check_speed_settings(
    parallel: ParallelSettings, precision: Precision, on_gpu: bool, capability: tuple[int, int] | None
) -> None:
    """`capability` is the oldest GPU's compute capability, where that is known."""
    if parallel.matmul_library == "onednn" and (on_gpu or precision != "fp32"):
        raise InputError("matmul_library onednn is for fp32 on a CPU.", "Leave it at auto.")
    if not parallel.float8:
        return
    if capability and capability < OLDEST_FLOAT8_GPU:
        problem = f"A GPU of compute capability {capability[0]}.{capability[1]} has no float8 arithmetic."
        raise InputError(problem, "It takes 8.9 or more, as in an L40S or an H100. Leave float8 off.")
    if precision == "fp16":
        raise InputError("float8 does not go with fp16.", "Pass --precision bf16.")
    if parallel.tp_size > 1:
        raise InputError("float8 does not go with tp_size above 1.", "Shard the model instead, or leave float8 off.")
    if not importlib.util.find_spec("torchao"):
        raise InputError("float8 needs torchao.", "Install the float8 extra: pip install torchao")
