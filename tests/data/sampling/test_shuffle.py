from hypothesis import given
from hypothesis import strategies as st

from launcher.data.sampling.shuffle import permute


@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))
