import numpy as np
import pytest

from launcher.data.sampling.mixture import IGNORED
from launcher.data.tokenizers.base import load_tokenizer
from launcher.data.tokenizers.encode import encode_prompt
from tests.support.data import documents, one_epoch, prepared, tokenizer_folder
from tests.support.files import write_lines

MESSAGES = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["q?", "a.", "r?", "b."], strict=True)
]


def test_a_template_that_rewrites_earlier_turns():
    turn = "{{ m.role[0] }}:{{ '(think)' if m.role == 'assistant' and loop.last }}{{ m.content }}</s>|"
    tokenizer = load_tokenizer(
        tokenizer_folder("{% for m in messages %}" + turn + "{% endfor %}{{ 'a:' if add_generation_prompt }}")
    )
    assert documents(write_lines("a.jsonl", [{"messages": MESSAGES}]), tokenizer) == [
        "u:q?</s>|a:[a.</s>|]u:r?</s>|a:[(think)b.</s>|]"
    ]


@pytest.mark.hub
def test_a_real_chat_template_gives_its_own_ids_with_loss_on_the_answers(hub_model):
    tokenizer = load_tokenizer(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["config.json", "tokenizer*.json"]))
    rows = one_epoch(prepared(write_lines("a.jsonl", [{"messages": MESSAGES}]), tokenizer).train)
    assert rows.inputs.tolist() == tokenizer.wrapped.apply_chat_template(MESSAGES, return_dict=False)[:-1]
    assert tokenizer.decode(rows.targets[rows.targets >= 0].tolist()) == "a.<|im_end|>b.<|im_end|>"


TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}{{ 'a:' if add_generation_prompt }}"


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_prompt_is_encoded_as_training_had_it(template):
    tokenizer = load_tokenizer(tokenizer_folder(template))
    row = one_epoch(prepared(write_lines("a.jsonl", [{"messages": MESSAGES[:2]}]), tokenizer).train)
    prompt_length = np.flatnonzero(row.targets != IGNORED)[0] + 1
    assert encode_prompt("q?", tokenizer, chat=True) == row.inputs[:prompt_length].tolist()
