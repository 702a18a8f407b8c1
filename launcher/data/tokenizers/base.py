"""Five kinds of tokenizer behind one interface. Each can be saved for AutoTokenizer."""

import functools
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from launcher.data.tokenizers.locate import BYTE_VOCABULARY, BYTES, KINDS, read_vocab
from launcher.errors import InputError, first_line

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
USUAL_BOS = ["<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]"]
USUAL_EOS = ["</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]"]


class Tokenizer(ABC):
    size: int
    bos: int | None
    eos: int
    fingerprint: str
    has_chat_template = False

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Any]:
        """The ids of each text, as a list or an array, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...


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
    return hashlib.sha256(repr(content).encode()).hexdigest()[:24]


class FastTokenizer(Tokenizer):
    def __init__(self, backend: Any, bos: int | None, eos: int, fingerprint: str) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.bos, self.eos, self.fingerprint = backend, bos, eos, fingerprint
        self.size = max(backend.get_vocab().values()) + 1

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        # A copy: special tokens match in text, which they must not do while training.
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        ids = {"bos_token": self.bos, "eos_token": self.eos}
        special = {role: backend.id_to_token(id) for role, id in ids.items() if id is not None}
        backend.add_special_tokens(list(special.values()))
        if bos := special.get("bos_token"):
            steps = tokenizers.processors.TemplateProcessing(f"{bos} $A", f"{bos} $A $B", [(bos, self.bos)])
            backend.post_processor = steps
        backend.save(str(folder / "tokenizer.json"), pretty=False)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        (folder / "tokenizer_config.json").write_text(
            json.dumps(config | special | {"pad_token": special["eos_token"]})
        )


def vocab_tokenizer(tokens: list[str], name: str) -> FastTokenizer:
    """FM9G's greedy longest match. It is how `tokenizers` finds added tokens, so every word is made one."""
    ids, reserved = {token: id for id, token in enumerate(tokens)}, {*SPECIAL_TOKENS, *BYTE_TOKENS}
    if len(ids) < len(tokens) or not reserved <= ids.keys():
        problem = "repeats a token" if len(ids) < len(tokens) else f"lacks {min(reserved - ids.keys())}"
        raise InputError(f"{name} {problem}.", "It needs <unk>, <s>, </s> and <0x00> to <0xFF>, and no token twice.")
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
    bos, eos = ([id for id in map(backend.token_to_id, usual) if id is not None] for usual in (USUAL_BOS, USUAL_EOS))
    if not eos:
        hint = "Put a tokenizer_config.json that names its eos_token beside it."
        raise InputError(f"{name} has none of the usual end tokens ({', '.join(USUAL_EOS)}).", hint)
    return FastTokenizer(backend, bos[0] if bos else None, eos[0], fingerprint_of(Path(name).read_bytes()))


class ByteTokenizer(Tokenizer):
    size, bos, eos, fingerprint = BYTE_VOCABULARY, 1, 2, BYTES

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return [np.frombuffer(text.encode(), np.uint8) + np.uint32(len(SPECIAL_TOKENS)) for text in texts]

    def decode(self, ids: list[int]) -> str:
        pieces = [*map(str.encode, SPECIAL_TOKENS), *(bytes([byte]) for byte in range(256))]
        return b"".join(pieces[id if id < self.size else 0] for id in ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        vocab_tokenizer(SPECIAL_TOKENS + BYTE_TOKENS, BYTES).save(folder)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        own = self.wrapped
        if own.eos_token_id is None:
            raise InputError(f"The tokenizer {name} has no end token.", "Set eos_token in its tokenizer_config.json.")
        self.bos, self.eos = own.bos_token_id, own.eos_token_id
        self.has_chat_template = bool(own.chat_template)
        vocabulary, backend = own.get_vocab(), getattr(own, "backend_tokenizer", None)
        self.size = max(vocabulary.values()) + 1
        self.fast = FastTokenizer(backend, self.bos, self.eos, "") if backend else None
        content = backend.to_str() if backend else (type(own).__name__, sorted(vocabulary.items()))
        self.fingerprint = fingerprint_of(content, self.bos, self.eos, own.chat_template)

    @functools.cached_property
    def wrapped(self) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # From the hub, the file system or the tokenizer's own code.
            hint = "Check the name and the network. If it has code of its own that you trust, pass --trust_remote_code."
            raise InputError(f"Cannot load the tokenizer {self.name}: {first_line(error)}", hint) from None

    def __getstate__(self) -> dict[str, Any]:
        # A worker that meets no conversation then never pays for importing transformers.
        return {key: value for key, value in vars(self).items() if key != "wrapped"}

    def encode(self, texts: list[str]) -> Sequence[Any]:
        if self.fast:
            return self.fast.encode(texts)
        return [self.wrapped.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return str(self.wrapped.decode(ids))

    def save(self, folder: Path) -> None:
        self.wrapped.save_pretrained(folder)
