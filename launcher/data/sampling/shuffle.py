"""Hashing and shuffling that need no state, and give the same result on every machine and numpy."""

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
MASK = 2**64 - 1
# The constants of the SplitMix64 generator.
INCREMENT = 0x9E3779B97F4A7C15
FIRST_FACTOR = 0xBF58476D1CE4E5B9
SECOND_FACTOR = 0x94D049BB133111EB
FEISTEL_ROUNDS = 6


def mix(values: Hashes) -> Hashes:
    """A 64-bit hash of each value, in an array of the same shape."""
    values = values + np.uint64(INCREMENT)
    for shift, factor in ((30, FIRST_FACTOR), (27, SECOND_FACTOR)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def mix_numbers(*numbers: int) -> int:
    """One 64-bit hash of all the numbers, in their order. It serves as a seed."""
    value = 0
    for number in numbers:
        value = (value + number + INCREMENT) & MASK
        value = ((value ^ (value >> 30)) * FIRST_FACTOR) & MASK
        value = ((value ^ (value >> 27)) * SECOND_FACTOR) & MASK
        value ^= value >> 31
    return value


def permute(index: int, size: int, key: int) -> int:
    """Where `index` goes in a random order of `size` items, without making the order: a Feistel network."""
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    # The network permutes a power of four. Going on until the index is in range again permutes `size`.
    while True:
        left = index >> half_bits
        right = index & half_mask
        for number in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (mix_numbers(key + (number << 56) + right) & half_mask)
        index = (left << half_bits) | right
        if index < size:
            return index


def positions_within(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """[sum of lengths]: 0, 1, 2, 0, 1 for lengths 3 and 2."""
    return np.arange(int(lengths.sum())) - np.repeat(np.cumsum(lengths) - lengths, lengths)
