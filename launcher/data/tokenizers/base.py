"""Five kinds of tokenizer behind one interface. Each can be saved for AutoTokenizer."""

import functools
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from numpy.typing import NDArray

from launcher.data.tokenizers.locate import BYTE_VOCABULARY, BYTES, KINDS, read_vocab
from launcher.data.tokenizers.templates import Templates, as_templates, read_templates
from launcher.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ids = list[int] | NDArray[np.uint32]

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
USUAL_BOS = ["<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]"]
USUAL_EOS = ["</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]"]
# For private use, so no tokenizer joins it with what follows.
ANCHOR = "\ue000"


@dataclass(frozen=True, slots=True)
class Mark:
    """An added token that is no word: a special one, or a tag such as <tool_call>."""

    text: str
    is_special: bool


class Tokenizer(ABC):
    size: int
    """One more than the highest id."""
    bos: int | None
    eos: int
    opening: list[int]
    """The ids that it puts before a text: often BOS, and often none though it names one."""
    fingerprint: str
    """Of its files. It is part of the cache's keys."""
    chat_templates: Templates
    """Its own, or those that the setting names. Empty if there are none."""
    unknown: int | None = None
    """The id of what it cannot spell, if it has one for that alone."""
    sanitizes_chats = False
    """Whether `apply_chat_template` spells out the special tokens in a message, where others encode them."""

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Ids]:
        """The ids of each text, as a list or an array, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """The text, with its special tokens spelled out."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files from which AutoTokenizer gives the same ids."""

    @property
    @abstractmethod
    def exported(self) -> "Tokenizer":
        """As AutoTokenizer opens what `save` writes. There BOS and EOS are tokens in a text too, as templates need."""

    @property
    def special_tokens(self) -> dict[str, str]:
        """By the names that a chat template has for them, such as `eos_token`."""
        return self.exported.special_tokens

    @property
    def marks(self) -> dict[int, Mark]:
        """By id."""
        return self.exported.marks

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether it takes each text for the start of a word, as SentencePiece does."""
        first, second = self.encode(["a", "b"])
        return self.decode([*map(int, first), *map(int, second)]).strip() == "a b"

    def encode_side(self, texts: list[str], is_target: bool) -> list[list[int]]:
        """The ids of an encoder-decoder's sources or targets, with the special tokens that the tokenizer adds."""
        return [[*self.opening, *map(int, ids)] for ids in self.encode(texts)]

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a text that follows other tokens directly."""
        anchor, whole = (list(ids) for ids in self.encode([ANCHOR, ANCHOR + text]))
        if self.adds_space and whole[: len(anchor)] == anchor:
            return whole[len(anchor) :]
        return list(self.encode([text])[0])


def load_tokenizer(name: str, trust_remote_code: bool = False, chat_template: str = "") -> Tokenizer:
    """`name` is what `choose_tokenizer` returned."""
    tokenizer = _open(name, trust_remote_code)
    if chat_template:
        tokenizer.chat_templates = read_templates(chat_template)
    return tokenizer


def _open(name: str, trust_remote_code: bool) -> Tokenizer:
    if name == BYTES:
        return ByteTokenizer()
    if not os.path.isfile(name):
        return HuggingFaceTokenizer(name, trust_remote_code)
    if name.endswith(".txt"):
        return vocab_tokenizer(read_vocab(Path(name)), name)
    if name.endswith(".json"):
        return _json_tokenizer(name)
    from launcher.data.tokenizers.sentencepiece import SentencePieceTokenizer

    return SentencePieceTokenizer(name)


def fingerprint_of(*content: object) -> str:
    """Pass only built-in values, whose repr never changes: caches are found by the result."""
    return hashlib.sha256(repr(content).encode()).hexdigest()[:24]


def _ids_before(text_ids: list[int], with_special: list[int]) -> list[int]:
    """What a tokenizer has put before a text's own ids."""
    starts = (start for start in range(len(with_special)) if with_special[start:][: len(text_ids)] == text_ids)
    return with_special[: next(starts, 0)]


def _marks_among(added: Iterable[tuple[int, tokenizers.AddedToken]]) -> dict[int, Mark]:
    return {
        id: Mark(token.content, token.special)
        for id, token in added
        if token.special or token.content[:1] + token.content[-1:] in ("<>", "[]")
    }


class FastTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library."""

    def __init__(
        self, backend: tokenizers.Tokenizer, bos: int | None, eos: int, opening: list[int], fingerprint: str = ""
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.bos = bos
        self.eos = eos
        self.opening = opening
        self.fingerprint = fingerprint
        self.chat_templates = {}
        self.size = max(backend.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        self.exported.save(folder)

    @functools.cached_property
    def exported(self) -> Tokenizer:
        # A copy: special tokens match in its text, which in FM9G's plain text they must not.
        return _ExportedTokenizer(tokenizers.Tokenizer.from_str(self.backend.to_str()), self)


class _ExportedTokenizer(FastTokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, original: FastTokenizer) -> None:
        super().__init__(backend, original.bos, original.eos, original.opening)
        backend.add_special_tokens(list(self.special_tokens.values()))
        opening = [(backend.id_to_token(id), id) for id in self.opening]
        start = [token for token, _ in opening]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*start, "$A"], pair=[*start, "$A", "$B"], special_tokens=opening
        )

    @property
    def exported(self) -> Tokenizer:
        return self

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        ids = {"bos_token": self.bos, "eos_token": self.eos, "pad_token": self.eos}
        return {role: str(self.backend.id_to_token(id)) for role, id in ids.items() if id is not None}

    @functools.cached_property
    def marks(self) -> dict[int, Mark]:
        return _marks_among(self.backend.get_added_tokens_decoder().items())

    def save(self, folder: Path) -> None:
        self.backend.save(str(folder / "tokenizer.json"), pretty=False)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        (folder / "tokenizer_config.json").write_text(json.dumps(config | self.special_tokens))


def vocab_tokenizer(tokens: list[str], name: str) -> FastTokenizer:
    """FM9G's greedy longest match. It is how `tokenizers` finds added tokens, so every word is made one."""
    ids = {token: id for id, token in enumerate(tokens)}
    reserved = {*SPECIAL_TOKENS, *BYTE_TOKENS}
    hint = "It needs <unk>, <s>, </s> and <0x00> to <0xFF>, and no token twice."
    if len(ids) < len(tokens):
        raise InputError(f"{name} repeats a token.", hint)
    if not reserved <= ids.keys():
        raise InputError(f"{name} lacks {min(reserved - ids.keys())}.", hint)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>", byte_fallback=True))
    # Tokens that are not `normalized` are found first. So in the export no word, such as ".<", takes a part of </s>.
    words = (token for token in tokens if len(token) > 1 and token not in reserved)
    backend.add_tokens([tokenizers.AddedToken(word, normalized=True) for word in words])
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return FastTokenizer(backend, ids["<s>"], ids["</s>"], [ids["<s>"]], fingerprint_of(tokens))


def _json_tokenizer(name: str) -> FastTokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(name)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{name} is not a tokenizer: {first_line(error)}", f"It may be {KINDS}.") from None
    bos = _first_known(backend, USUAL_BOS)
    eos = _first_known(backend, USUAL_EOS)
    if eos is None:
        hint = "Put a tokenizer_config.json that names its eos_token beside it."
        raise InputError(f"{name} has none of the usual end tokens ({', '.join(USUAL_EOS)}).", hint)
    backend.no_padding()
    backend.no_truncation()
    opening = _ids_before(backend.encode("a", add_special_tokens=False).ids, backend.encode("a").ids)
    return FastTokenizer(backend, bos, eos, opening, fingerprint_of(Path(name).read_bytes()))


def _first_known(backend: tokenizers.Tokenizer, tokens: list[str]) -> int | None:
    return next((id for id in map(backend.token_to_id, tokens) if id is not None), None)


class ByteTokenizer(Tokenizer):
    """SPECIAL_TOKENS, and then an id for each byte."""

    size = BYTE_VOCABULARY
    bos = SPECIAL_TOKENS.index("<s>")
    eos = SPECIAL_TOKENS.index("</s>")
    fingerprint = BYTES

    def __init__(self) -> None:
        self.opening = [SPECIAL_TOKENS.index("<s>")]
        self.chat_templates = {}

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) + np.uint32(len(SPECIAL_TOKENS)) for text in texts]

    def decode(self, ids: list[int]) -> str:
        pieces = [*map(str.encode, SPECIAL_TOKENS), *(bytes([byte]) for byte in range(256))]
        return b"".join(pieces[id if id < self.size else 0] for id in ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        self.exported.save(folder)

    @functools.cached_property
    def exported(self) -> Tokenizer:
        return vocab_tokenizer(SPECIAL_TOKENS + BYTE_TOKENS, BYTES).exported


class HuggingFaceTokenizer(Tokenizer):
    """Whatever AutoTokenizer opens."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name = name
        self.trust_remote_code = trust_remote_code
        wrapped = self.wrapped
        if wrapped.eos_token_id is None:
            raise InputError(f"The tokenizer {name} has no end token.", "Set eos_token in its tokenizer_config.json.")
        self.bos = wrapped.bos_token_id
        self.eos = wrapped.eos_token_id
        if wrapped.unk_token_id not in (self.bos, self.eos):
            self.unknown = wrapped.unk_token_id
        self.opening = _ids_before(wrapped.encode("a", add_special_tokens=False), wrapped.encode("a"))
        self.chat_templates = as_templates(wrapped.chat_template)
        self.sanitizes_chats = bool(getattr(wrapped, "sanitize_control_tokens", False))
        self._special_tokens = dict(wrapped.special_tokens_map)
        self._marks = _marks_among(wrapped.added_tokens_decoder.items())
        vocabulary = wrapped.get_vocab()
        self.size = max(vocabulary.values()) + 1
        backend = getattr(wrapped, "backend_tokenizer", None)
        self.fast = FastTokenizer(backend, self.bos, self.eos, self.opening) if backend else None
        content = backend.to_str() if backend else (type(wrapped).__name__, sorted(vocabulary.items()))
        self.fingerprint = fingerprint_of(content, self.bos, self.eos, wrapped.chat_template)

    @functools.cached_property
    def wrapped(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # From the hub, the file system or the tokenizer's own code.
            hint = "Check the name and the network. If it has code of its own that you trust, pass --trust_remote_code."
            raise InputError(f"Cannot load the tokenizer {self.name}: {first_line(error)}", hint) from None

    def __getstate__(self) -> dict[str, object]:
        # A worker then never pays for importing transformers' models, and torch with them.
        return {key: value for key, value in vars(self).items() if key != "wrapped"}

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        if self.fast:
            return self.fast.encode(texts)
        return [self.wrapped.encode(text, add_special_tokens=False) for text in texts]

    def encode_side(self, texts: list[str], is_target: bool) -> list[list[int]]:
        # A target may have another language's tag, or a vocabulary of its own.
        try:
            encoded = (
                self.wrapped(text_target=texts, verbose=False) if is_target else self.wrapped(texts, verbose=False)
            )
        except (KeyError, TypeError, ValueError) as error:
            hint = "If it needs languages, set src_lang and tgt_lang in its tokenizer_config.json."
            raise InputError(f"The tokenizer {self.name} cannot encode a pair: {first_line(error)}", hint) from None
        return list(encoded["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return self.fast.decode(ids) if self.fast else str(self.wrapped.decode(ids))

    def save(self, folder: Path) -> None:
        self.wrapped.save_pretrained(folder)

    @property
    def exported(self) -> Tokenizer:
        return self

    @property
    def special_tokens(self) -> dict[str, str]:
        return self._special_tokens

    @property
    def marks(self) -> dict[int, Mark]:
        return self._marks
