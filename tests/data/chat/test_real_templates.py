"""The rules for chats, on every template that TRL ships: those of real models, and TRL's own versions of them."""

import importlib.util
import re
from pathlib import Path

import jinja2
import pytest

from launcher.data.tokenizers.base import load_tokenizer
from launcher.errors import InputError
from tests.support.chats import (
    TOOLS,
    answer,
    as_parts,
    call,
    check_rules,
    exchanges,
    hf_tokenizer,
    result,
    user,
    with_template,
)

TEMPLATES = {
    path.stem: path.read_text()
    for path in sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
}
SAMPLE = ("llama3_1", "qwen2_5", "qwen3", "gemma3", "gptoss", "deepseekv3", "glm4moe", "phi3")
# The wheel has no tokenizers. These are the shapes of their special tokens.
SPECIAL = r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</s>"
THINKING = {"enable_thinking": True, "thinking": True}
RECORDS = {
    "turns": {"messages": exchanges(7)},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, *exchanges(2)]},
    "reasoning": {
        "messages": [user("Six?"), answer("Even.", reasoning_content="It halves."), *exchanges(1)],
        "chat_template_kwargs": THINKING,
    },
    "inline reasoning": {
        "messages": [*exchanges(1), user("Six?"), answer("<think>\nIt halves.\n</think>\n\nEven.")],
        "chat_template_kwargs": THINKING,
    },
    "tools": {
        "messages": [
            user("Rain?"),
            answer("", tool_calls=[call("Oslo")]),
            result("9 mm"),
            answer("Yes, much."),
            *exchanges(1),
        ],
        "tools": TOOLS,
    },
    "two calls": {
        "messages": [user("Rain?"), answer("I look.", tool_calls=[call("Oslo"), call("Lima", 2)])],
        "tools": TOOLS,
    },
}
# What the record has to lose in transformers' own rendering, or be refused by it, for a refusal to be right.
NEEDED = {
    "turns": [],
    "system": ["Be brief."],
    "reasoning": ["It halves."],
    "inline reasoning": [],
    "tools": ["The weather.", "Oslo", "9 mm"],
    "two calls": ["The weather.", "Oslo", "Lima", "I look."],
}


@pytest.fixture(scope="module")
def reference():
    return hf_tokenizer(marks=sorted(set(re.findall(SPECIAL, "".join(TEMPLATES.values())))))


def rendered(reference, source, record, messages):
    try:
        options = record.get("chat_template_kwargs", {})
        return reference.apply_chat_template(
            messages, tools=record.get("tools"), chat_template=source, tokenize=False, **options
        )
    except (jinja2.TemplateError, TypeError):
        return ""


def test_there_are_many():
    assert len(TEMPLATES) > 100
    assert set(SAMPLE) <= TEMPLATES.keys()


@pytest.fixture(scope="module")
def tokenizer(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    reference.save_pretrained(folder)
    return load_tokenizer(str(folder))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in TEMPLATES]
)
def test_the_rules_hold_or_the_template_has_no_place_for_the_record(tokenizer, reference, name):
    source = TEMPLATES[name]
    tokenizer = with_template(tokenizer, source)
    takes_text = "question 0?" in rendered(reference, source, {}, exchanges(1))
    for kind, record in RECORDS.items():
        spelled = record["messages"] if takes_text else as_parts(record["messages"])
        try:
            check_rules(record, tokenizer, reference, source, spelled)
        except InputError as refusal:
            assert "--chat_template" in refusal.message
            text = rendered(reference, source, record, spelled[:2] if kind == "reasoning" else spelled)
            assert not all(part in text for part in NEEDED[kind]), refusal


@pytest.mark.parametrize(
    ("name", "documents"), [("llama3_1", 1), ("qwen2_5", 1), ("gemma3", 1), ("qwen3", 7), ("gptoss", 7)]
)
def test_only_a_template_that_rewrites_earlier_turns_gets_an_example_for_each_answer(
    tokenizer, reference, name, documents
):
    tokenizer = with_template(tokenizer, TEMPLATES[name])
    assert check_rules(RECORDS["turns"], tokenizer, reference, TEMPLATES[name]) == documents


def test_a_long_use_of_tools_stays_one_example_until_the_next_question(tokenizer, reference):
    steps = [
        message
        for n in range(12)
        for message in (
            answer("", tool_calls=[call(f"Town {n}.", n)], reasoning_content=f"Try {n}."),
            result(f"{n} mm." if n % 5 else "", n),
        )
    ]
    record = {
        "messages": [user("Rain?"), *steps[:14], answer("No.", reasoning_content="Hm."), user("Now?"), *steps[14:]]
    }
    tokenizer = with_template(tokenizer, TEMPLATES["qwen3"])
    assert check_rules(record | {"tools": TOOLS}, tokenizer, reference, TEMPLATES["qwen3"]) == 2
