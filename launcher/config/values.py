"""Values as people type them, validated by pydantic against their setting; and written back as text."""

import functools
import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from launcher.config.fields import FieldSpec, SettingValue
from launcher.errors import InputError, closest, shorten

NUMBER = r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?"
# Counts end up in int64 tensors and index arithmetic.
LARGEST = 10**15
# These hold several names with commas between them, which a file or a program may give as a list.
TAKE_NAMES = ("data", "eval_data", "hosts", "lora_layer")


def parse_value(spec: FieldSpec, raw: object, where: str) -> SettingValue:
    """`raw` as the type of `spec`, within its bounds. `where` is its file and line, or the like, for the error."""
    try:
        return _adapter(spec).validate_python(raw)
    except ValidationError as error:
        raise _in_words(error, spec, raw, where) from None


def as_text(value: object) -> str:
    """The spelling that `parse_value` reads back. Whole numbers have no decimal point."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _in_words(error: ValidationError, spec: FieldSpec, raw: object, where: str) -> InputError:
    """pydantic words an error for each member of a union; a user wants to hear once what the setting takes."""
    hints = [str(one["ctx"]["error"]) for one in error.errors() if one["type"] == "value_error"]
    near = closest(str(raw).lower(), spec.words)
    if near:
        hints = [f"Did you mean {near}?"]
    hint = " ".join(filter(None, [*hints, f"It takes {spec.expects}."]))
    return InputError(f"{spec.key} cannot be {shorten(raw)} ({where}).", hint)


@functools.cache
def _adapter(spec: FieldSpec) -> TypeAdapter[SettingValue]:
    respell = BeforeValidator(lambda raw: _respell(spec, raw))
    annotation = (spec.field.annotation, *spec.field.metadata, respell)
    return TypeAdapter(Annotated[annotation])  # type: ignore[arg-type]


def _respell(spec: FieldSpec, raw: object) -> object:
    """Mend the spellings that pydantic does not know, and refuse those that it would guess at."""
    if spec.key in TAKE_NAMES and isinstance(raw, list | tuple):
        return ",".join(str(_respell_one(spec, name)) for name in raw)
    if not spec.is_list:
        return _respell_one(spec, raw)
    items = raw if isinstance(raw, list | tuple) else [raw]
    if spec.words:  # None of them has a comma.
        items = [word for item in items for word in (item.split(",") if isinstance(item, str) else [item])]
    return [_respell_one(spec, item) for item in items if item != ""]


def _respell_one(spec: FieldSpec, raw: object) -> object:
    if isinstance(raw, list | tuple | dict):
        raise ValueError
    word = str(raw).strip().lower()
    if word in spec.words:
        return word
    if spec.kind is str:
        return _text(raw)
    if spec.kind is bool:
        return word.removesuffix(".0")
    if spec.kind in (int, float):
        return _number(word, whole=spec.kind is int)
    return word


def _text(raw: object) -> str:
    if isinstance(raw, bool) or raw is None:
        raise ValueError("Put it in quotes if it is a name.")
    text = str(raw)
    if "\0" in text:
        raise ValueError("No program can be given a NUL character.")
    # The surrogates that are left out stand for the bytes of a file name that is not UTF-8.
    if not text.isascii() and re.search("[\ud800-\udc7f\udd00-\udfff]", text):
        raise ValueError("It holds half of a Unicode surrogate pair.")
    return text


def _number(word: str, whole: bool) -> Decimal:
    """A Decimal, so that 2e4 is exactly a whole number."""
    if re.fullmatch(r"[+-]?\d+(,\d+)+(\.\d+)?", word):
        raise ValueError("A comma may group thousands or mark decimals; write the number without one.")
    if len(word) > 100 or not re.fullmatch(NUMBER, word):
        raise ValueError
    if whole and re.fullmatch(r"[1-9]\d{0,2}\.000", word):
        raise ValueError(f"It may mean {word[:-4]} or {word.replace('.', '')}; write one of those.")
    number = Decimal(word)
    if abs(number) > LARGEST:
        raise ValueError(f"It is larger than {LARGEST:.0e}.")
    return number
