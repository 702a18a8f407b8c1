"""Records that mark for themselves what bears loss: token ids with labels, and axolotl's segments of text."""

from dataclasses import dataclass

from launcher.data.sources.columns import Columns, UnusableRecordError, as_flag
from launcher.errors import shorten

IGNORED_LABEL = -100
# Each has a 1 for every token that bears loss.
MASK_COLUMNS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: list[int]
    bears_loss: list[bool]


@dataclass(frozen=True, slots=True)
class Stretches:
    stretches: list[tuple[str, bool]]
    """Each text, and whether it bears loss."""


def has_marks(record: Columns) -> bool:
    """A single number in `labels` is a class, and no mark."""
    return isinstance(record.get("labels"), list) or any(map(record.is_filled, MASK_COLUMNS))


def read_token_ids(record: Columns) -> TokenIds:
    """As transformers' models take them: a label stands at the place of its own token. Padding is left out."""
    ids = _numbers(record, "input_ids")
    bears_loss = [True] * len(ids)
    if str(record.get("labels")).startswith("["):
        labels = _numbers(record, "labels", len(ids))
        if any(label not in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)):
            raise UnusableRecordError(f"a label is neither its own token nor {IGNORED_LABEL}; do not shift the labels")
        bears_loss = [label != IGNORED_LABEL for label in labels]
    for column in filter(record.is_filled, MASK_COLUMNS):
        bears_loss = [bool(one and other) for one, other in zip(bears_loss, _mask(record, column, ids), strict=True)]
    is_packed = len(record.items("seq_lengths")) > 1 or record.items("position_ids").count(0) > 1
    if is_packed:
        raise UnusableRecordError("seq_lengths or position_ids mark several documents in it; give each its own record")
    if record.is_filled("attention_mask"):
        real = [place for place, is_real in enumerate(_mask(record, "attention_mask", ids)) if is_real]
        return TokenIds([ids[place] for place in real], [bears_loss[place] for place in real])
    return TokenIds(ids, bears_loss)


def _mask(record: Columns, column: str, ids: list[int]) -> list[int]:
    mask = _numbers(record, column, len(ids))
    if not set(mask) <= {0, 1}:
        raise UnusableRecordError(f"{column} holds other numbers than 0 and 1")
    return mask


def _numbers(record: Columns, column: str, length: int | None = None) -> list[int]:
    items = record.items(column)
    numbers = [item for item in items if isinstance(item, int)]
    if len(numbers) < len(items):
        raise UnusableRecordError(f"{column} holds {shorten(items, 40)}, not whole numbers")
    if length not in (None, len(numbers)):
        raise UnusableRecordError(f"{column} has {len(numbers)} items, and input_ids has {length}")
    return numbers


def read_segments(record: Columns) -> Stretches:
    """`[{"text": ..., "label": true}, ...]`."""
    stretches = []
    for item in record.items("segments"):
        bears_loss = as_flag(item.get("label")) if isinstance(item, dict) else None
        if bears_loss is None or not isinstance(item, dict):
            raise UnusableRecordError(f"segments holds {shorten(item, 40)}, not a text with a label of true or false")
        stretches.append((Columns(item).required_text("text"), bears_loss))
    return Stretches(stretches)
