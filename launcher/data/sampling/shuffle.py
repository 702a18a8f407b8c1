"""Hashing and shuffling that need no state, and give the same result on every machine and numpy."""

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
MASK = 2**64 - 1
# The constants of the SplitMix64 generator.
INCREMENT, FIRST, SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
ROUNDS = 6


def mix(values: Hashes) -> Hashes:
    values = values + np.uint64(INCREMENT)
    for shift, factor in ((30, FIRST), (27, SECOND)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def mix_numbers(*numbers: int) -> int:
    value = 0
    for number in numbers:
        value = (value + number + INCREMENT) & MASK
        value = (value ^ value >> 30) * FIRST & MASK
        value = (value ^ value >> 27) * SECOND & MASK
        value ^= value >> 31
    return value


def permute(index: int, size: int, key: int) -> int:
    """Where `index` goes in a random order of `size` items, without making the order: a Feistel network."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for number in range(ROUNDS):
            left, right = right, left ^ (mix_numbers(key + (number << 56) + right) & low)
        index = left << half | right
        if index < size:
            return index


def positions_within(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, 2, 0, 1 for lengths 3 and 2."""
    return np.arange(int(lengths.sum())) - np.repeat(np.cumsum(lengths) - lengths, lengths)
