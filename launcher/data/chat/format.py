"""All that is found out once about a tokenizer's chat template."""

import functools
from dataclasses import dataclass

from launcher.data.chat.dialect import Dialect, dialect_of
from launcher.data.chat.end_marks import EndMarks, find_end_marks
from launcher.data.chat.template import template_of
from launcher.data.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: Tokenizer
    """In its exported form, which is the one that inference has."""
    dialect: Dialect
    end_marks: EndMarks


@functools.lru_cache(4)
def chat_format(tokenizer: Tokenizer, has_tools: bool) -> ChatFormat:
    dialect = dialect_of(template_of(tokenizer, has_tools), has_tools)
    return ChatFormat(tokenizer.exported, dialect, find_end_marks(dialect, tokenizer.exported))
