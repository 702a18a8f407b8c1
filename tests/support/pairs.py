"""Tiny encoder-decoders, and what plain transformers makes of their pairs, one at a time."""

from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from launcher.data.tokenizers.base import ByteTokenizer
from tests.support.files import write_lines
from tests.support.tiny_models import tiny_model

WORDS = ["the", "loss", "falls", "a", "rank", "waits", "学习", "row"]
PAIRS = [
    (" ".join(WORDS[(n + k) % 8] for k in range(1 + n * 5 % 9)), " ".join(WORDS[n * k % 8] for k in range(1 + n % 4)))
    for n in range(12)
]
"""Sources and targets of many lengths."""
FLAGS = {"pretrained_model": "base", "data": "pairs.jsonl", "src_txt": "from", "tgt_txt": "to", "tokenizer_path": None}


def save_encoder_decoder(model_type="t5", folder="base", **changes):
    layers = {"num_layers": 2, "num_decoder_layers": 2, "encoder_layers": 2, "decoder_layers": 2}
    layers = {key: 2 for key in layers if ("num_" in key) == ("t5" in model_type)}
    usual = {"is_decoder": False, "decoder_start_token_id": 0, "vocab_size": 259, "forced_eos_token_id": None}
    if "t5" in model_type:
        del usual["forced_eos_token_id"]
    if model_type == "marian":
        usual["decoder_vocab_size"] = 259
    tiny_model(model_type, seq2seq=True, **layers | usual | changes).save_pretrained(folder)
    ByteTokenizer().save(Path(folder))
    write_pairs(PAIRS)


def write_pairs(pairs, name="pairs.jsonl"):
    return write_lines(name, [{"from": source, "to": target} for source, target in pairs])


def plain_encoder_decoder(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")


def plain_pair_loss(model, pairs, folder="base"):
    """The mean over all targets, with `labels` alone."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for source, target in pairs:
        labels = tokenizer(text_target=target)["input_ids"]
        labels += [tokenizer.eos_token_id] * (tokenizer.eos_token_id not in labels)
        output = model(input_ids=torch.tensor([tokenizer(source)["input_ids"]]), labels=torch.tensor([labels]))
        total += output.loss * len(labels)
        count += len(labels)
    return total / count
