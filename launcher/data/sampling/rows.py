"""What a mixture needs of a source, whether its rows are in the token cache or in the user's own token files."""

from typing import Protocol

from launcher.data.cache.index import RowSummary
from launcher.data.tokenizers.encode import Tokens


class Rows(Protocol):
    name: str
    rows: int
    tokens: int
    """The positions that its rows fill."""
    summary: RowSummary

    def read(self, row: int) -> list[Tokens]:
        """The tokens of each piece, [count + 1]: its inputs, and one more as the last target. Safe in any thread.

        Raises CacheError.
        """

    def highest_id(self) -> int: ...
