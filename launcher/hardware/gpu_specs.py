"""What the usual GPUs offer. Rates are the makers' figures for dense bf16 (fp16 on a V100 or T4)."""

import re
from dataclasses import dataclass

from launcher.errors import InputError, shorten
from launcher.units import GIB


@dataclass(frozen=True)
class GpuSpec:
    name: str
    memory_gib: float
    """What CUDA can allocate, which is less than the figure on the box."""
    tflops: float | None = None
    capability: tuple[int, int] | None = None
    """Its compute capability, where that is too low for some setting."""

    @property
    def memory_bytes(self) -> float:
        return self.memory_gib * GIB


# The first whose words are all in a name is taken, so a variant stands before its family.
KNOWN_GPUS = [
    GpuSpec("T4", 14.6, 65, (7, 5)),
    GpuSpec("V100-PCIe-16", 15.8, 112, (7, 0)),
    GpuSpec("V100-PCIe", 31.7, 112, (7, 0)),
    GpuSpec("V100-16", 15.8, 125, (7, 0)),
    GpuSpec("V100", 31.7, 125, (7, 0)),
    GpuSpec("A10", 22.0, 125, (8, 6)),
    GpuSpec("A10G", 22.0, 70, (8, 6)),
    GpuSpec("A30", 23.5, 165, (8, 0)),
    GpuSpec("A40", 44.3, 150, (8, 6)),
    GpuSpec("A5000", 23.6, 111, (8, 6)),
    GpuSpec("A6000", 47.4, 155, (8, 6)),
    GpuSpec("A100-40", 39.4, 312, (8, 0)),
    GpuSpec("A100-64", 63.4, 312, (8, 0)),
    GpuSpec("A100", 79.2, 312, (8, 0)),
    GpuSpec("A800-40", 39.4, 312, (8, 0)),
    GpuSpec("A800", 79.2, 312, (8, 0)),
    GpuSpec("L4", 22.0, 121),
    GpuSpec("L20", 44.4, 119),
    GpuSpec("L40", 44.4, 181),
    GpuSpec("L40S", 44.4, 362),
    GpuSpec("RTX3090", 23.6, 71, (8, 6)),
    GpuSpec("RTX4090", 23.5, 165),
    GpuSpec("RTX5090", 31.3, 209),
    GpuSpec("RTX6000-Ada", 47.4, 364),
    GpuSpec("RTX-PRO-6000", 95.0),  # Its editions differ too much in rate.
    GpuSpec("H20-3e", 139.7, 148),
    GpuSpec("H20", 95.0, 148),
    GpuSpec("H100-NVL", 93.0, 835),
    GpuSpec("H100-PCIe", 79.1, 756),
    GpuSpec("H100", 79.1, 989),
    GpuSpec("H800-PCIe", 79.1, 756),
    GpuSpec("H800", 79.1, 989),
    GpuSpec("H200-NVL", 139.7, 835),
    GpuSpec("H200", 139.7, 989),
    GpuSpec("GH200-144", 142.5, 989),
    GpuSpec("GH200", 94.5, 989),
    GpuSpec("B200", 178.3, 2250),
    GpuSpec("B300", 267.7, 2250),
    GpuSpec("GB200", 184.0, 2500),
    GpuSpec("GB300", 276.5, 2500),
    GpuSpec("GB10", 119.7),
]


def named_gpu(text: str) -> GpuSpec:
    """`A100-40`, `h100`, `A100-80GB`, or a size in GiB."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?(g|gb|gib)?", text.strip().lower())
    if size and float(size[1]) > 0:
        return GpuSpec(f"{size[1]} GiB GPU", float(size[1]))
    known = None if size else recognise_gpu(text)
    if known:
        return known
    raise InputError(
        f"gpu cannot be {shorten(text)}.",
        f"It takes a size in GiB, or one of {', '.join(c.name for c in KNOWN_GPUS)}.",
    )


def recognise_gpu(name: str) -> GpuSpec | None:
    """The GPU that a name such as NVML's `NVIDIA A100-SXM4-40GB` stands for. None for a MIG device."""
    words = {re.sub(r"^(\d+)gb?$", r"\1", word) for word in re.findall(r"[a-z0-9]+", name.lower())}
    if "mig" in words:
        return None
    words |= {f"rtx{word}" for word in words}
    return next((spec for spec in KNOWN_GPUS if set(spec.name.lower().split("-")) <= words), None)
