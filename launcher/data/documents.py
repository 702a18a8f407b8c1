"""From examples, of whatever shape, to the documents that the cache holds."""

import functools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher.data.chat.encode import encode_chats, encode_question
from launcher.data.chat.examples import ChatExample
from launcher.data.chat.format import chat_format
from launcher.data.chat.layout import Layout, lay_out
from launcher.data.chat.pieces import PieceEncoder
from launcher.data.chat.reach import is_long
from launcher.data.pairs import pair_documents
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import Conversation
from launcher.data.sources.examples import Example, PromptAndAnswer
from launcher.data.sources.marked import Stretches, TokenIds
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import NO_LOSS, Document, Tokens, encode_documents
from launcher.data.tokenizers.framing import frame_of

NO_FAMILY = 0


@dataclass(frozen=True, slots=True)
class LeftOut:
    """The answers of one conversation that are in no document, since their context fills a row."""

    family: int
    answers: int
    longest: int
    """About how many tokens it takes to hold them."""


@dataclass(frozen=True, slots=True)
class ChatDraft:
    example: ChatExample
    family: int
    """The same for all examples of a conversation with several answers, so that they are held out together."""
    left_out: LeftOut | None = None
    """Only with a conversation's first example."""


Draft = Document | ChatDraft | PromptAndAnswer
"""What is yet to be encoded. The last is an encoder-decoder's pair."""


@dataclass
class Encoded:
    tokens: Tokens
    """Of all documents, end to end."""
    lengths: NDArray[np.int64]
    """[documents]"""
    families: NDArray[np.uint64]
    """[documents]: numbers of 32 bits, or NO_FAMILY."""
    end_ids: set[int]
    """The tokens in which the chats' answers end."""
    left_out: list[LeftOut]


def depends_on_reach(example: object, loss_on_all: bool) -> bool:
    return isinstance(example, Conversation) and not loss_on_all and is_long(example)


def drafts_of(example: Example, tokenizer: Tokenizer, loss_on_all: bool, reach: int | None) -> Iterable[Draft]:
    """Raises UnusableRecordError, and does so before it yields any."""
    if isinstance(example, PromptAndAnswer):
        answer = example.answer, True
        return [frame_of(tokenizer).around([(example.prompt, False), answer] if example.prompt else [answer])]
    if isinstance(example, Stretches):
        return [frame_of(tokenizer).around([stretch for stretch in example.stretches if stretch[0]])]
    if isinstance(example, TokenIds):
        return [_given_ids(example, tokenizer)]
    format = chat_format(tokenizer, bool(example.tools))
    return _chat_drafts(example, lay_out(example, format, last_only=loss_on_all, reach=reach))


def size_of(draft: Draft) -> int:
    """In characters, or ids."""
    if isinstance(draft, PromptAndAnswer):
        return len(draft.prompt) + len(draft.answer)
    return len(draft.example.text) if isinstance(draft, ChatDraft) else sum(len(content) for content, _ in draft)


@dataclass
class DraftEncoder:
    """For the batches of one file, in their order."""

    tokenizer: Tokenizer
    loss_on_all: bool

    @functools.cached_property
    def _pieces(self) -> PieceEncoder:
        """Only chats need the exported tokenizer, which may take a while to make."""
        return PieceEncoder(self.tokenizer.exported)

    def encode(self, drafts: list[Draft]) -> Encoded:
        documents = [draft for draft in drafts if isinstance(draft, list)]
        pairs = [draft for draft in drafts if isinstance(draft, PromptAndAnswer)]
        if pairs:
            documents += pair_documents(pairs, self.tokenizer)
        families = [NO_FAMILY] * len(documents)
        chats = [draft for draft in drafts if isinstance(draft, ChatDraft)]
        if chats:
            encoded = encode_chats([chat.example for chat in chats], self._pieces)
            for chat, its_documents in zip(chats, encoded, strict=True):
                documents += its_documents
                families += [chat.family] * len(its_documents)
        tokens, lengths = encode_documents(documents, self.tokenizer, self.loss_on_all)
        end_ids = {answer.end.id for chat in chats for answer in chat.example.answers}
        left_out = [chat.left_out for chat in chats if chat.left_out]
        return Encoded(tokens, lengths, np.array(families, np.uint64), end_ids, left_out)


def encode_prompt(prompt: str, tokenizer: Tokenizer, chat: bool = False) -> list[int]:
    """The ids that training would put before the answer to `prompt`. Never empty, since a model needs an input."""
    if chat:
        return encode_question(prompt, tokenizer) or [tokenizer.eos]
    tokens, _ = encode_documents([frame_of(tokenizer).start(prompt)], tokenizer)
    return (tokens & ~NO_LOSS).tolist() or [tokenizer.eos]


def _given_ids(example: TokenIds, tokenizer: Tokenizer) -> Document:
    """As they are: whoever made them has decided on BOS and EOS."""
    for id in (min(example.ids), max(example.ids)):
        if not 0 <= id < tokenizer.size:
            problem = f"input_ids holds {id}, but the tokenizer's ids end at {tokenizer.size - 1}"
            raise UnusableRecordError(f"{problem}; name the one that made them with --tokenizer_path")
    runs = np.flatnonzero(np.diff(example.bears_loss)) + 1
    bounds = zip([0, *runs], [*runs, len(example.ids)], strict=True)
    return [(example.ids[start:stop], example.bears_loss[start]) for start, stop in bounds]


def _chat_drafts(conversation: Conversation, layout: Layout) -> Iterator[ChatDraft]:
    first = next(layout.examples)
    family = NO_FAMILY
    if sum(message.is_trained for message in conversation.messages) > 1:
        # Of the first example as it would be in full, so that max_length does not decide what is held out.
        text = next((gap.text for gap in reversed(layout.gaps) if gap.continues(first)), first.text)
        family = zlib.crc32(text.encode()) or 1
    left_out = None
    if layout.gaps:
        answers = sum(len(gap.answers) for gap in layout.gaps)
        left_out = LeftOut(family, answers, longest=max(gap.tokens for gap in layout.gaps))
    yield ChatDraft(first, family, left_out)
    for example in layout.examples:
        yield ChatDraft(example, family)
