"""Chats as users write them, and a check of their rows against transformers' own `apply_chat_template`."""

import copy
import itertools
import shutil
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from launcher.data.tokenizers.base import load_tokenizer
from tests.support.data import prepared
from tests.support.files import write_lines

NO_LOSS = 2**31
MARKS = ["<sys>", "<ask>", "<say>", "<done>"]
SIMPLE = (
    "{% for m in messages %}{{ {'system': '<sys>', 'assistant': '<say>'}.get(m.role, '<ask>') }}{{ m.content }}<done>"
    "{% endfor %}{{ '<say>' if add_generation_prompt }}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": CITY}}]


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(city, number=1):
    function = {"name": "forecast", "arguments": {"city": city}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(content, number=1):
    return {"role": "tool", "content": content, "tool_call_id": f"call{number:05}", "name": "forecast"}


def exchanges(count):
    return [message for n in range(count) for message in (user(f"question {n}?"), answer(f"answer {n}."))]


def hf_tokenizer(template=SIMPLE, marks=MARKS, adds_bos=True, merges=(("Ċ", "Ċ"), ("Ġ", "a"))):
    """An id for each byte, and two tokens that can span the end of a prompt: two line breaks, and " a"."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<bos>", "<eos>", *marks])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", len(words))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=template)


def ours(reference):
    """The same tokenizer as fmlaunch opens it."""
    folder = tempfile.mkdtemp(dir=".")
    reference.save_pretrained(folder)
    return load_tokenizer(folder)


def with_template(tokenizer, source):
    changed = copy.copy(tokenizer)
    changed.chat_templates = {"default": source}
    return changed


def token_documents(records, tokenizer, **settings):
    """Each document's ids and which of them bear loss, shortest first; and the ids at which the export would stop."""
    shutil.rmtree("cache", ignore_errors=True)
    Path("chats.jsonl").unlink(missing_ok=True)
    data = prepared(write_lines("chats.jsonl", records), tokenizer, **{"max_length": 2**20, **settings})
    rows = (data.train.documents(row) for row in range(data.train.streams[0].rows.rows))
    documents = sorted((tokens.tolist() for row in rows for tokens in row), key=len)
    return [([id % NO_LOSS for id in ids], [id < NO_LOSS for id in ids]) for ids in documents], data.end_ids


def runs_of(bears_loss):
    start = 0
    for is_target, run in itertools.groupby(bears_loss):
        stop = start + len(list(run))
        yield start, stop, is_target
        start = stop


def shown(records, reference, **settings):
    """Each document as text, with its targets in brackets. `reference` is a Hugging Face tokenizer."""
    documents, _ = token_documents(records, ours(reference), **settings)
    return [
        "".join(
            f"[{reference.decode(ids[start:stop])}]" if is_target else reference.decode(ids[start:stop])
            for start, stop, is_target in runs_of(bears_loss)
        )
        for ids, bears_loss in documents
    ]


def check_rules(record, tokenizer, reference, template=None, spelled=None):
    """Asserts the four rules for every answer of the record, and returns how many documents it became.

    `spelled` are the record's messages as the template takes them, where that is another way.
    """
    documents, end_ids = token_documents([record], tokenizer)
    trained = [
        (ids[:start], ids[start:stop])
        for ids, bears_loss in documents
        for start, stop, is_target in runs_of(bears_loss)
        if is_target
    ]
    messages = record["messages"]
    indices = [index for index, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight", 1)]
    assert len(trained) == len(indices)
    for index in indices:
        prompt = reference.apply_chat_template(
            (spelled or messages)[:index],
            tools=record.get("tools"),
            chat_template=template,
            add_generation_prompt=True,
            return_dict=False,
            **record.get("chat_template_kwargs", {}),
        )
        written = [ids for context, ids in trained if context == prompt]
        assert len(written) == 1, f"no answer has the context of message {index}"
        assert [id in end_ids for id in written[0]] == [False] * (len(written[0]) - 1) + [True]
        text = reference.decode(written[0])
        assert all(part in text for part in _parts_of(messages[index])), text
        others = (part for other in messages if other is not messages[index] for part in _parts_of(other))
        assert not any(part in text for part in others), text
        assert text.count("</think>") <= 1, text
    return len(documents)


def _parts_of(message):
    """Every text of a checked record has to be one that no other message holds."""
    reasoning, _, content = (message.get("content") or "").rpartition("</think>")
    reasoning = message.get("reasoning_content") or reasoning.replace("<think>", "")
    cities = [one["function"]["arguments"]["city"] for one in message.get("tool_calls", [])]
    return [part.strip() for part in (reasoning, content, *cities) if part.strip()]


def as_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
