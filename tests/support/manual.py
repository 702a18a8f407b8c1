"""The manual's examples, and the files that they need."""

import re
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM

from launcher.data.tokenizers.base import ByteTokenizer
from tests.support.files import ROOT


def blocks(page):
    """Each block of code, as its language, its text, and the output that the page shows for it."""
    pattern = r"(?s)```(bash|python)\n(.*?)```\n(?:\n```text\n(.*?)```)?"
    return re.findall(pattern, page.read_text())


def recipe(word):
    (block,) = (block for _, block, _ in blocks(ROOT / "docs/recipes.md") if word in block)
    return block


def write_base_model():
    sizes = {
        "vocab_size": 259,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)).save_pretrained("base-model")
    ByteTokenizer().save(Path("base-model"))
