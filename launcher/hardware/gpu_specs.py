"""What the usual GPUs offer. Rates are the makers' figures for dense bf16 (fp16 on a V100 or T4)."""

import re
from dataclasses import dataclass

from launcher.errors import InputError, shorten


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    """What CUDA can allocate, which is less than the figure on the box."""
    tflops: float | None = None


CARDS = [
    Card("T4", 14.6, 65),
    Card("V100-16", 15.8, 125),
    Card("V100", 31.7, 125),
    Card("A10", 22.0, 125),
    Card("A40", 44.3, 150),
    Card("A6000", 47.4, 155),
    Card("A100-40", 39.4, 312),
    Card("A100", 79.2, 312),
    Card("A800", 79.2, 312),
    Card("L4", 22.0, 121),
    Card("L40S", 44.4, 362),
    Card("RTX3090", 23.6, 71),
    Card("RTX4090", 23.5, 165),
    Card("H20", 95.0, 148),
    Card("H100-PCIe", 79.1, 756),
    Card("H100", 79.1, 989),
    Card("H800", 79.1, 989),
    Card("H200", 139.7, 989),
    Card("B200", 178.3, 2250),
]


def named_card(text: str) -> Card:
    """`A100-40`, `h100`, `A100-80GB`, or a size in GiB."""
    if size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(g|gb|gib)?", text.strip().lower()):
        if float(size[1]) > 0:
            return Card(f"{size[1]} GiB GPU", float(size[1]))
    elif card := recognise(text):
        return card
    raise InputError(
        f"gpu cannot be {shorten(text)}.",
        f"It takes a size in GiB, or one of {', '.join(c.name for c in CARDS)}.",
    )


def recognise(name: str) -> Card | None:
    """The card that a name such as NVML's `NVIDIA A100-SXM4-40GB` stands for."""
    words = set(re.findall(r"[a-z0-9]+", re.sub(r"(?<=\d)gb?\b", "", name.lower())))
    words |= {f"rtx{word}" for word in words}
    return next((card for card in CARDS if set(card.name.lower().split("-")) <= words), None)
