"""Five kinds of tokenizer behind one interface. Each can be saved for AutoTokenizer."""

import functools
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from numpy.typing import NDArray

from launcher.data.tokenizers.locate import BYTE_VOCABULARY, BYTES, KINDS, read_vocab
from launcher.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ids = list[int] | NDArray[np.uint32]

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
USUAL_BOS = ["<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]"]
USUAL_EOS = ["</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]"]


class Tokenizer(ABC):
    size: int
    """One more than the highest id."""
    bos: int | None
    eos: int
    fingerprint: str
    """Changes with anything that changes the ids. It is part of the cache's keys."""
    has_chat_template = False

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Ids]:
        """The ids of each text, as a list or an array, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """The text, with its special tokens spelled out."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files from which AutoTokenizer gives the same ids."""

    def encode_start(self, text: str) -> list[int]:
        """The ids of a text that starts a record: after BOS, if there is one."""
        ids = [int(id) for id in self.encode([text])[0]]
        return ids if self.bos is None else [self.bos, *ids]


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Tokenizer:
    """`name` is what `choose_tokenizer` returned."""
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


class FastTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library."""

    def __init__(self, backend: tokenizers.Tokenizer, bos: int | None, eos: int, fingerprint: str) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.bos = bos
        self.eos = eos
        self.fingerprint = fingerprint
        self.size = max(backend.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        # A copy: special tokens match in text, which they must not do while training.
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        ids = {"bos_token": self.bos, "eos_token": self.eos}
        special = {role: backend.id_to_token(id) for role, id in ids.items() if id is not None}
        backend.add_special_tokens(list(special.values()))
        if self.bos is not None:
            bos = special["bos_token"]
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=f"{bos} $A", pair=f"{bos} $A $B", special_tokens=[(bos, self.bos)]
            )
        backend.save(str(folder / "tokenizer.json"), pretty=False)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **special,
            "pad_token": special["eos_token"],
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config))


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
    words = (token for token in tokens if len(token) > 1 and token not in reserved)
    backend.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return FastTokenizer(backend, ids["<s>"], ids["</s>"], fingerprint_of(tokens))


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
    return FastTokenizer(backend, bos, eos, fingerprint_of(Path(name).read_bytes()))


def _first_known(backend: tokenizers.Tokenizer, tokens: list[str]) -> int | None:
    return next((id for id in map(backend.token_to_id, tokens) if id is not None), None)


class ByteTokenizer(Tokenizer):
    """SPECIAL_TOKENS, and then an id for each byte."""

    size = BYTE_VOCABULARY
    bos = SPECIAL_TOKENS.index("<s>")
    eos = SPECIAL_TOKENS.index("</s>")
    fingerprint = BYTES

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) + np.uint32(len(SPECIAL_TOKENS)) for text in texts]

    def decode(self, ids: list[int]) -> str:
        pieces = [*map(str.encode, SPECIAL_TOKENS), *(bytes([byte]) for byte in range(256))]
        return b"".join(pieces[id if id < self.size else 0] for id in ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        vocab_tokenizer(SPECIAL_TOKENS + BYTE_TOKENS, BYTES).save(folder)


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
        self.has_chat_template = bool(wrapped.chat_template)
        vocabulary = wrapped.get_vocab()
        self.size = max(vocabulary.values()) + 1
        backend = getattr(wrapped, "backend_tokenizer", None)
        self.fast = FastTokenizer(backend, self.bos, self.eos, fingerprint="") if backend else None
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
        # A worker that meets no conversation then never pays for importing transformers.
        return {key: value for key, value in vars(self).items() if key != "wrapped"}

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        if self.fast:
            return self.fast.encode(texts)
        return [self.wrapped.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return str(self.wrapped.decode(ids))

    def save(self, folder: Path) -> None:
        self.wrapped.save_pretrained(folder)
