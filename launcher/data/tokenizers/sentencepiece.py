"""SentencePiece models: encoded by their own library, and saved in the form of `tokenizers`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers

from launcher.data.tokenizers.base import FastTokenizer, Ids, Tokenizer, fingerprint_of
from launcher.errors import InputError

SPACE = "\u2581"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: str) -> None:
        self.processor = sentencepiece.SentencePieceProcessor(model_file=path)
        self.size = self.processor.get_piece_size()
        self.eos = self.processor.eos_id()
        self.bos = self.processor.bos_id() if self.processor.bos_id() >= 0 else None
        self.opening = [] if self.bos is None else [self.bos]
        self.chat_templates = {}
        self.fingerprint = fingerprint_of(Path(path).read_bytes())
        if self.eos < 0:
            raise InputError(f"{path} has no end token.", "Train it with an eos_id.")

    def encode(self, texts: list[str]) -> Sequence[Ids]:
        # A worker of the cache gives its share of the cores in the variable that `tokenizers` reads. -1 is all.
        threads = int(os.environ.get("RAYON_NUM_THREADS", -1))
        return list(self.processor.encode(texts, num_threads=threads))

    def decode(self, ids: list[int]) -> str:
        text = ""
        run: list[int] = []
        for id in ids:
            if id >= self.size:  # A model may have more ids than its tokenizer.
                run.append(self.processor.unk_id())
            elif self.processor.is_control(id):  # The library would leave it out.
                text += self.processor.decode(run) + self.processor.id_to_piece(id)
                run = []
            else:
                run.append(id)
        return str(text + self.processor.decode(run))

    def save(self, folder: Path) -> None:
        self.exported.save(folder)

    @functools.cached_property
    def exported(self) -> Tokenizer:
        proto = sentencepiece_model_pb2.ModelProto.FromString(self.processor.serialized_model_proto())
        return FastTokenizer(_convert(proto), self.bos, self.eos, self.opening).exported


def _convert(proto: sentencepiece_model_pb2.ModelProto) -> tokenizers.Tokenizer:
    spec = proto.normalizer_spec
    backend = tokenizers.Tokenizer(_model(proto))

    normalising: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        normalising.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        normalising.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        normalising.append(normalizers.Prepend(" "))
    normalising.append(normalizers.Replace(" ", SPACE))
    backend.normalizer = normalizers.Sequence(normalising)

    user_defined = [piece.piece for piece in proto.pieces if piece.type == proto.SentencePiece.USER_DEFINED]
    backend.add_tokens([tokenizers.AddedToken(word, normalized=not spec.add_dummy_prefix) for word in user_defined])

    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        decoding.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _model(proto: sentencepiece_model_pb2.ModelProto) -> models.Model:
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    ids = {piece.piece: id for id, piece in enumerate(proto.pieces)}
    # SentencePiece joins the neighbours whose union scores best; a merge list says the same in order.
    normal = [piece for piece in proto.pieces if piece.type == proto.SentencePiece.NORMAL]
    ranked = [piece.piece for piece in sorted(normal, key=lambda piece: -piece.score)]
    halves = ((word[:at], word[at:]) for word in ranked for at in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    unknown = proto.pieces[trainer.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
