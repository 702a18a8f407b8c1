"""SentencePiece models: encoded by their own library, and saved in the form of `tokenizers`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers

from launcher.data.tokenizers.base import FastTokenizer, Tokenizer, fingerprint_of
from launcher.errors import InputError

SPACE = "\u2581"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: str) -> None:
        self.processor = sentencepiece.SentencePieceProcessor(model_file=path)
        self.size, self.eos = self.processor.get_piece_size(), self.processor.eos_id()
        self.bos = self.processor.bos_id() if self.processor.bos_id() >= 0 else None
        self.fingerprint = fingerprint_of(Path(path).read_bytes())
        if self.eos < 0:
            raise InputError(f"{path} has no end token.", "Train it with an eos_id.")

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return list(self.processor.encode(texts, num_threads=int(os.environ.get("RAYON_NUM_THREADS", -1))))

    def decode(self, ids: list[int]) -> str:
        text = ""
        run: list[int] = []
        for id in (id if id < self.size else self.processor.unk_id() for id in ids):
            if self.processor.is_control(id):  # The library would leave it out.
                text, run = text + self.processor.decode(run) + self.processor.id_to_piece(id), []
            else:
                run.append(id)
        return str(text + self.processor.decode(run))

    def save(self, folder: Path) -> None:
        proto = sentencepiece_model_pb2.ModelProto.FromString(self.processor.serialized_model_proto())
        FastTokenizer(_convert(proto), self.bos, self.eos, self.fingerprint).save(folder)


def _convert(proto: Any) -> Any:
    trainer, spec, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        model: Any = models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    else:
        ids = {piece.piece: id for id, piece in enumerate(proto.pieces)}
        # SentencePiece joins the neighbours whose union scores best; a merge list says the same in order.
        ranked = sorted((piece for piece in proto.pieces if piece.type == kinds.NORMAL), key=lambda p: -p.score)
        cuts = ((piece.piece[:at], piece.piece[at:]) for piece in ranked for at in range(1, len(piece.piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        unknown = proto.pieces[trainer.unk_id].piece
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    backend = tokenizers.Tokenizer(model)

    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps += [normalizers.Prepend(" ")] * spec.add_dummy_prefix + [normalizers.Replace(" ", SPACE)]
    backend.normalizer = normalizers.Sequence(steps)
    user_defined = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    backend.add_tokens([tokenizers.AddedToken(word, normalized=not spec.add_dummy_prefix) for word in user_defined])
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(undo + [decoders.Strip(" ", left=1)] * spec.add_dummy_prefix)
    return backend
