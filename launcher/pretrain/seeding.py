"""Seeding torch by what is being drawn, so that no generator's state needs to be saved or shared."""

import torch

from launcher.data.sampling.shuffle import mix_numbers


def seed_generators(device: torch.device, *numbers: int) -> None:
    """What torch draws next, on the CPU and on `device`, depends on `numbers` alone."""
    seed = mix_numbers(*numbers) >> 1  # Within a signed 64-bit integer.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
