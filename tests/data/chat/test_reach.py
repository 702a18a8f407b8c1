"""Leaving out the answers that no row reaches, beside preparing every one of them."""

import importlib.util
import random
import re
from pathlib import Path

import pytest

from launcher.data.chat import reach
from launcher.data.chat.template import ChatTemplate
from launcher.data.mistakes import likely_mistakes
from launcher.data.report import losses_in_brief
from launcher.data.sampling.pieces import RecordFate
from launcher.data.tokenizers.base import FastTokenizer
from launcher.errors import InputError
from tests.support.chats import (
    MARKS,
    SIMPLE,
    answer,
    call,
    exchanges,
    hf_tokenizer,
    ours,
    result,
    user,
    with_template,
)
from tests.support.data import prepared
from tests.support.files import write_lines

ROW = 600


def real(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


QWEN2_5, QWEN3 = real("qwen2_5"), real("qwen3")
FORGETS = SIMPLE.replace("in messages %", "in (messages if messages | length < 100 else messages[98:]) %")
SHORTENS_AFTER_TOOLS = SIMPLE.replace(
    "in messages %", "in (messages[-2:] if 'tool' in messages[-2:] | map(attribute='role') else messages) %"
)


@pytest.fixture
def under():
    base = ours(hf_tokenizer(marks=[*MARKS, "<|im_start|>", "<|im_end|>"]))
    return lambda template: with_template(base, template)


def in_full(monkeypatch, *args, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(reach, "FEW_ANSWERS", 10**9)
        return prepared(*args, cache="in-full", **settings)


def pieces(mixture):
    rows = mixture.streams[0].rows
    return sorted(piece.tolist() for row in range(rows.rows) for piece in rows.read(row))


def notes(mixture):
    return mixture.streams[0].rows.summary.notes


def tool_steps(count, thinks):
    return [
        message
        for n in range(count)
        for message in (
            answer("", tool_calls=[call(f"Town {n}.", n)], reasoning_content=f"Try {n}. " * 9 * thinks(n)),
            result(f"{n} mm.", n),
        )
    ]


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        pytest.param(QWEN2_5, exchanges, id="Qwen2.5"),
        pytest.param(QWEN3, exchanges, id="Qwen3"),
        pytest.param(QWEN3, lambda n: [user("Rain?"), *tool_steps(n, lambda n: n % 2), *exchanges(1)], id="tools"),
    ],
)
def test_of_500_turns_no_more_is_tokenised_than_of_50_and_each_is_rendered_a_few_times(
    under, monkeypatch, template, turns
):
    tokenizer = under(template)
    render, encode = ChatTemplate.render, FastTokenizer.encode
    work = {}

    def rendering(self, messages, **options):
        work["messages"] += len(messages)
        return render(self, messages, **options)

    def encoding(self, texts):
        work["chars"] += sum(map(len, texts))
        return encode(self, texts)

    def work_for(count):
        work.update(messages=0, chars=0)
        data = prepared(write_lines(f"{count}.jsonl", [{"messages": turns(count)}]), tokenizer, max_length=ROW)
        return work["messages"], work["chars"], data.train.streams[0].rows.tokens

    monkeypatch.setattr(ChatTemplate, "render", rendering)
    monkeypatch.setattr(FastTokenizer, "encode", encoding)
    work_for(20)  # The probes of the template.
    (few_messages, few_chars, few_tokens), (messages, chars, tokens) = work_for(50), work_for(500)
    assert (chars, tokens) == (few_chars, few_tokens)
    renderings = 3 if turns is exchanges else 16  # There, finding the end of the first round takes a search.
    assert messages - few_messages <= renderings * 2 * 450


def mixed(dice, thinks):
    """Some answers begin with a line break, which makes one token with the end of Qwen's prompt."""
    messages = []
    for n in range(dice.randint(18, 22)):
        messages.append(user(f"question {n}?" + "?" * dice.choice([0, 0, 0, 300])))
        if dice.random() < 0.15:
            messages += tool_steps(dice.randint(1, 4), lambda _: dice.random() < thinks)
        messages.append(answer("\n" * (dice.random() < 0.2) + f"answer {n}.", weight=int(dice.random() < 0.9)))
    return {"messages": messages}


@pytest.mark.parametrize(("template", "thinks"), [(QWEN2_5, 0), (QWEN3, 0.8)], ids=["Qwen2.5", "Qwen3"])
def test_the_same_tokens_are_trained_and_held_out(under, monkeypatch, template, thinks):
    dice = random.Random(0)
    records = [mixed(dice, thinks) for _ in range(4)]
    for number, record in enumerate(records):
        record["messages"][0]["content"] += str(number)
    given = write_lines("a.jsonl", records), under(template)
    settings = {"max_length": ROW, "eval_share": 0.4}
    ours, theirs = prepared(*given, **settings), in_full(monkeypatch, *given, **settings)
    for abridged, whole in (ours.train, theirs.train), (ours.evaluation, theirs.evaluation):
        assert pieces(abridged) == pieces(whole)
        assert notes(abridged)[RecordFate.OUT_OF_REACH]


LONG_QUESTION = [user("?" * 1700), answer("Yes.")]
SPANNING = [*exchanges(3), user("?" * 3000), answer("\nNo."), *exchanges(20)]


@pytest.mark.parametrize(
    ("template", "messages", "options", "leaves_out"),
    [
        pytest.param(QWEN3, [user("Rain?"), *tool_steps(30, lambda n: n < 15), *exchanges(3)], {}, True, id="thoughts"),
        pytest.param(FORGETS, exchanges(160), {}, True, id="a template that starts afresh"),
        pytest.param(
            SHORTENS_AFTER_TOOLS,
            [*exchanges(130), user("q"), answer("r"), result("9"), answer("s"), *exchanges(9)],
            {},
            False,
            id="one kind with a short prompt",
        ),
        pytest.param(QWEN2_5, LONG_QUESTION + exchanges(40), {"do_compact": True}, True, id="too long to be compacted"),
        pytest.param(QWEN2_5, SPANNING, {"oversize_rule": "drop"}, True, id="a token spans the last prompt's end"),
        pytest.param(SIMPLE, [answer("Hello."), *exchanges(140)], {}, False, id="split like text"),
    ],
)
def test_the_same_tokens_where_a_full_row_is_not_the_end(under, monkeypatch, template, messages, options, leaves_out):
    write_lines("a.jsonl", [{"messages": messages}, {"messages": exchanges(1)}])
    settings = {"tokenizer": under(template), "entries": [{"path": "a.jsonl", **options}], "max_length": 2000}
    ours, theirs = prepared(**settings).train, in_full(monkeypatch, **settings).train
    assert pieces(ours) == pieces(theirs)
    assert (RecordFate.OUT_OF_REACH in notes(ours)) == leaves_out


def test_num_samples_chooses_among_all_examples(under, monkeypatch):
    write_lines("a.jsonl", [{"messages": exchanges(40)}])
    settings = {"tokenizer": under(QWEN3), "entries": [{"path": "a.jsonl", "num_samples": 20}], "max_length": ROW}
    assert pieces(prepared(**settings).train) == pieces(in_full(monkeypatch, **settings).train)


def test_every_answer_is_counted_where_it_would_have_been_trained_or_held_out(under):
    records = [{"messages": [user(f"topic {n}"), *exchanges(40)[1:]]} for n in range(10, 16)]
    data = prepared(write_lines("a.jsonl", records), under(QWEN3), max_length=ROW, eval_share=0.4)
    summaries = [mixture.streams[0].rows.summary for mixture in (data.train, data.evaluation)]
    assert sum(summary.records + summary.notes[RecordFate.OUT_OF_REACH] for summary in summaries) == 6 * 40
    assert f"{summaries[0].notes[RecordFate.OUT_OF_REACH]} more answers" in losses_in_brief(data)[0]


def test_the_warning_estimates_the_length_that_holds_all(under, monkeypatch):
    given = write_lines("a.jsonl", [{"messages": exchanges(200)}]), under(QWEN2_5)
    (warning,) = likely_mistakes(prepared(*given, max_length=ROW))
    needed = in_full(monkeypatch, *given, max_length=ROW).train.streams[0].rows.longest()
    assert re.search(r"1 of 1 records are cut .*, and 1\d\d more answers are left out", warning)
    assert int(re.search(r"of about (\d+)", warning)[1]) == pytest.approx(needed, rel=0.1)


def test_a_kind_of_answer_that_the_template_cannot_write_is_refused_beyond_the_row_too(under):
    messages = exchanges(60)
    messages[81] = messages[119] = answer("x", thinking="Hm.")
    with pytest.raises(InputError, match="message 82: the chat template leaves out its reasoning"):
        prepared(write_lines("a.jsonl", [{"messages": messages}]), under(SIMPLE), max_length=ROW)


def test_the_rows_do_not_depend_on_the_lengths_that_the_cache_has_served(under, monkeypatch):
    monkeypatch.setattr("launcher.data.cache.build.BATCH_CHARS", 1)
    monkeypatch.setattr("launcher.data.cache.build.SHARD_RECORDS", 2)
    records = [{"messages": exchanges(count)} for count in (1, 2, 3, 20, 4, 18, 5)]
    given = write_lines("a.jsonl", records), under(QWEN3)
    for length in (ROW, 2**20, 300):
        shared, fresh = (prepared(*given, max_length=length, cache=cache) for cache in ("cache", f"cache-{length}"))
        assert (shared.fingerprint, notes(shared.train)) == (fresh.fingerprint, notes(fresh.train))
        assert shared.train.streams[0].rows.summary.records + notes(shared.train).get(RecordFate.OUT_OF_REACH, 0) == 53


def test_the_tokens_of_shorter_conversations_serve_every_length(under):
    given = write_lines("a.jsonl", [{"messages": exchanges(16)}]), under(QWEN3)
    for length in (100, ROW):
        prepared(*given, max_length=length)
    assert len(list(Path("cache").rglob("*.shard"))) == 1
