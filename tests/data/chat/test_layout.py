import pytest

from launcher.data.chat import layout
from launcher.data.chat.format import chat_format
from launcher.data.chat.template import ChatTemplate
from launcher.data.documents import encode_prompt
from launcher.data.sampling.pieces import RecordFate
from launcher.data.sources.conversations import Conversation, Message
from launcher.data.tokenizers.base import load_tokenizer
from tests.support.chats import (
    SIMPLE,
    TOOLS,
    answer,
    call,
    check_rules,
    exchanges,
    hf_tokenizer,
    ours,
    result,
    shown,
    user,
)
from tests.support.data import BYTES, documents, prepared, sentencepiece_model
from tests.support.files import fm9g_vocab, write, write_lines

REWRITES = SIMPLE.replace("<done>", "{{ '!' if loop.last and m.role == 'assistant' }}<done>")
REWRITES_EARLIER_ROUNDS = (
    "{% set round = namespace(start=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set round.start = loop.index %}{% endif %}{% endfor %}"
) + SIMPLE.replace("<done>", "{{ '!' if loop.index > round.start and m.role == 'assistant' }}<done>")


@pytest.fixture
def rendered(monkeypatch):
    """How many messages each rendering was given."""
    counts = []
    render = ChatTemplate.render

    def counting(self, messages, **options):
        counts.append(len(messages))
        return render(self, messages, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    return counts


def test_the_work_for_500_turns_grows_with_the_turns(rendered):
    (text,) = shown([{"messages": exchanges(500)}], hf_tokenizer())
    assert text == "".join(f"<ask>question {n}?<done><say>[answer {n}.<done>]" for n in range(500))
    assert sum(rendered) < 5 * 1000


def test_under_a_template_that_rewrites_them_each_answer_is_rendered_twice_however_many_there_are(
    rendered, monkeypatch
):
    reference = hf_tokenizer(REWRITES)
    expected = shown([{"messages": exchanges(60)}], reference)
    monkeypatch.setattr(layout, "CHARS_HELD", sum(map(len, expected)) // 10)
    rendered.clear()
    assert shown([{"messages": exchanges(60)}], reference) == expected
    assert sum(count > 4 for count in rendered) <= 2 * 60  # The probes of a template are shorter.


@pytest.mark.slow
def test_the_work_for_rounds_of_tool_calls_that_are_rewritten_grows_with_their_examples(rendered):
    format = chat_format(ours(hf_tokenizer(REWRITES_EARLIER_ROUNDS)), has_tools=False)

    def work_per_character(rounds):
        steps = [
            Message("user", "q"),
            *[Message("assistant", "a"), Message("tool", "r")] * 2,
            Message("assistant", "b"),
        ]
        rendered.clear()
        examples = list(layout.lay_out(Conversation(steps * rounds), format).examples)
        assert [len(example.answers) for example in examples] == [3] * rounds
        return sum(rendered) / sum(len(example.text) for example in examples)

    assert work_per_character(80) < 1.1 * work_per_character(20)


def test_odd_turns_in_a_long_conversation_cost_a_few_renderings_each(rendered):
    messages = exchanges(200)
    messages[100] = user("")
    messages[201] = answer("It ends in <done>, you see.", weight=0)
    messages[301]["weight"] = 0
    (text,) = shown([{"messages": messages}], hf_tokenizer())
    turns = zip(messages[::2], messages[1::2], strict=True)
    expected = [(asked["content"], f"{said['content']}<done>", said.get("weight", 1)) for asked, said in turns]
    assert text == "".join(f"<ask>{q}<done><say>{f'[{a}]' if weight else a}" for q, a, weight in expected)
    assert sum(rendered) < 20 * 400


def test_an_earlier_answer_that_is_rewritten_for_its_content_gets_an_example_of_its_own():
    template = SIMPLE.replace("m.content", "m.content if loop.last else m.content[:20]")
    messages = exchanges(12)
    messages[13] = answer("An answer that goes on and on.")
    reference = hf_tokenizer(template)
    assert check_rules({"messages": messages}, ours(reference), reference) == 2


def test_examples_too_large_to_hold_are_the_same_and_a_late_refusal_leaves_none(monkeypatch):
    good, bad = {"messages": exchanges(6)}, {"messages": [*exchanges(5), user("q"), answer("x", thinking="Hm.")]}
    expected = shown([good], hf_tokenizer(REWRITES))
    monkeypatch.setattr(layout, "CHARS_HELD", 100)
    monkeypatch.setattr("launcher.data.cache.build.BATCH_CHARS", 100)
    monkeypatch.setattr("launcher.data.cache.build.SHARD_RECORDS", 2)
    assert shown([bad, good], hf_tokenizer(REWRITES), max_bad_records=1) == expected
    assert len(expected) == 6


def test_the_examples_of_a_conversation_are_counted_and_held_out_together():
    records = [{"messages": [user(f"topic {n}"), *exchanges(3)[1:]]} for n in range(40)]
    data = prepared(write_lines("a.jsonl", records), ours(hf_tokenizer(REWRITES)), eval_share=0.3, packing=False)
    tokenizer = hf_tokenizer()

    def topics(mixture):
        rows = range(mixture.streams[0].rows.rows)
        return [tokenizer.decode(mixture.batch(row, 1).inputs.tolist()).split("<done>")[0] for row in rows]

    trained, held_out = topics(data.train), topics(data.evaluation)
    assert not set(trained) & set(held_out)
    assert len(held_out) == 3 * len(set(held_out)) > 0
    assert data.train.streams[0].rows.summary.notes[RecordFate.FURTHER_EXAMPLE] == 80


def test_without_a_template_everything_has_a_plain_place():
    messages = [user("q"), answer("a", thinking="t", tool_calls=[call("Oslo")]), result("9"), answer("b")]
    assert documents(write_lines("a.jsonl", [{"messages": messages, "tools": [{"name": "forecast"}]}])) == [
        '<s>Tools: [{"type": "function", "function": {"name": "forecast"}}]\\nHuman: q\\nAssistant:'
        '[<think>t</think>a<tool_call>{"name": "forecast", "arguments": {"city": "Oslo"}}</tool_call></s>]'
        "\\nObservation: 9\\nAssistant:[b</s>]"
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: "bytes",
        lambda: write("vocab.txt", fm9g_vocab(".<", "answer", ":a", "Human")),
        lambda: sentencepiece_model(model_type="bpe", normalization_rule_name="identity"),
    ],
)
def test_the_rules_hold_for_tokenizers_of_a_file_as_they_are_exported(make, tmp_path):
    from transformers import AutoTokenizer

    from launcher.data.chat.template import trained_templates

    tokenizer = load_tokenizer(str(make()))
    tokenizer.save(tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    reference.chat_template = trained_templates(tokenizer)["default"]
    check_rules({"messages": exchanges(5), "tools": TOOLS}, tokenizer, reference)
    prompt = reference.apply_chat_template([user("q?")], add_generation_prompt=True, return_dict=False)
    assert encode_prompt("q?", tokenizer, chat=True) == prompt


def test_the_report_says_when_there_is_no_template():
    assert "--chat_template" in prepared(write_lines("a.jsonl", [{"messages": exchanges(1)}]), BYTES).notes[0]
    assert prepared(write_lines("b.jsonl", [{"text": "a"}]), BYTES).notes == []


def test_the_template_for_tools_is_taken_for_a_record_with_tools():
    reference = hf_tokenizer({"default": SIMPLE, "tool_use": "{{ tools[0].function.name }}" + SIMPLE})
    assert shown([{"messages": [user("q"), answer("x")], "tools": tools} for tools in (None, TOOLS)], reference) == [
        "<ask>q<done><say>[x<done>]",
        "forecast<ask>q<done><say>[x<done>]",
    ]


@pytest.mark.hub
def test_a_real_tokenizer_gives_its_own_ids_with_loss_on_the_answers(hub_model):
    tokenizer = load_tokenizer(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["config.json", "tokenizer*.json"]))
    assert check_rules({"messages": exchanges(6)}, tokenizer, tokenizer.wrapped) == 1
