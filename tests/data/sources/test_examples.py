import json

import pytest

from launcher.data.sampling.pieces import RecordFate
from launcher.errors import InputError
from tests.support.chats import answer, user
from tests.support.data import documents, prepared, summary
from tests.support.files import write, write_lines

CHAT = "<s>S\\nHuman: q\\nAssistant:[a</s>]\\nHuman: r\\nAssistant:[b</s>]"
TURNS = list(zip(["system", "user", "assistant", "user", "assistant", "user"], "Sqarbx", strict=True))


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"text": "a"}, {}, "<s>[a</s>]"),
        ({"input": None, "output": "a"}, {}, "<s>[a</s>]"),
        ({"input": "q", "output": 42}, {}, "<s>q[42</s>]"),
        ({"input": "q", "output": "a"}, {"stage": "pt"}, "<s>[qa</s>]"),
        ({"de": "q", "en": "a", "text": "x"}, {"src_txt": "de", "tgt_txt": "en"}, "<s>q[a</s>]"),
        ({"de": "q", "output": "a"}, {"src_txt": "de"}, "<s>q[a</s>]"),
        ({"de": "q"}, {"src_txt": "de"}, "<s>[q</s>]"),
        ({"instruction": "i", "input": "q", "output": "a"}, {}, "<s>Human: i\\nq\\nAssistant:[a</s>]"),
        ({"instruction": "r", "output": "b", "system": "S", "history": [["q", "a"]]}, {}, CHAT),
        ({"messages": [{"role": role, "content": text} for role, text in TURNS]}, {}, CHAT),
        (
            {
                "system": "S",
                "conversations": [{"from": {"user": "human"}.get(r, "gpt"), "value": t} for r, t in TURNS[1:]],
            },
            {},
            CHAT,
        ),
    ],
)
def test_shapes_of_records(record, settings, expected):
    assert documents(write_lines("a.jsonl", [record]), **settings) == [expected]


def test_llama_factory_names():
    write("data/chat.json", [{"talk": [{"who": "me", "said": "q"}, {"who": "it", "said": "a"}]}])
    write("data/wiki.txt", "\n".join(map(str, range(30))))
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    chat = {"file_name": "chat.json", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags}
    write(
        "data/dataset_info.json",
        {"chat": chat, "wiki": {"file_name": "wiki.txt", "columns": {"prompt": "text"}, "num_samples": 7}},
    )
    assert documents("chat") == ["<s>Human: q\\nAssistant:[a</s>]"]
    assert documents("chat", stage="pt") == ["<s>[Human: q\\nAssistant:a</s>]"]
    assert [stream.rows.summary.records for stream in prepared("chat,wiki").train.streams] == [1, 7]


QA = "<s>Human: q\\nAssistant:[a</s>]"
CALL = {"name": "f", "arguments": {"x": 1}}
CALLED = (
    '<s>Tools: [{"type": "function", "function": {"name": "f"}}]\\nHuman: q\\n'
    'Assistant:[<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call></s>]\\nObservation: 2\\nAssistant:[a</s>]'
)


def instructed(text, role="system"):
    return [{"role": role, "content": text}, user("q"), answer("a")]


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        # TRL
        ({"prompt": [user("q")], "completion": [answer("a")]}, QA),
        ({"prompt": [user("q")], "completion": "a"}, QA),
        ({"prompt": [user("q")], "completion": [user("q"), answer("a")]}, QA),
        (
            {"prompt": [user("p"), answer("b"), user("q")], "completion": [answer("a")]},
            "<s>Human: p\\nAssistant:b</s>\\nHuman: q\\nAssistant:[a</s>]",
        ),
        ({"input_ids": [1, 100, 101, 2], "labels": [-100, -100, 101, 2], "attention_mask": [1] * 4}, "<s>a[b</s>]"),
        (
            {"input_ids": [1, 100, 101, 2, 2], "completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1] * 4 + [0]},
            "<s>a[b</s>]",
        ),
        ({"input_ids": [1, 100, 101]}, "<s>[ab]"),
        # OpenAI
        ({"messages": [{"role": "developer", "content": "S"}, user("q"), answer("a")]}, "<s>S\\n" + QA[3:]),
        ({"messages": [user([{"type": "text", "value": "q"}]), answer([{"type": "text", "text": "a"}])]}, QA),
        (
            {
                "functions": [{"name": "f"}],
                "messages": [
                    user("q"),
                    answer(None, function_call={"name": "f", "arguments": '{"x": 1}'}),
                    {"role": "function", "name": "f", "content": "2"},
                    answer("a"),
                ],
            },
            CALLED,
        ),
        # LLaMA-Factory
        (
            {
                "tools": json.dumps([{"name": "f"}]),
                "conversations": sharegpt(
                    ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "a")
                ),
            },
            CALLED,
        ),
        # axolotl
        ({"segments": [{"label": False, "text": "q"}, {"label": True, "text": "a"}]}, "<s>q[a</s>]"),
        ({"question": "q", "answer": "a"}, "<s>q[a</s>]"),
        # One system text in two places.
        ({"system": "S\n", "system_prompt": "S", "messages": instructed("S")}, "<s>S\\n" + QA[3:]),
        ({"system": "S", "messages": instructed("")}, "<s>S\\n" + QA[3:]),
        # Empty fields, and metadata.
        (
            {
                "messages": [user("q"), answer("a", tool_calls=None, weight=None)],
                "images": [],
                "tools": "",
                "label": None,
            },
            QA,
        ),
        ({"prompt": json.dumps([user("q")]), "completion": json.dumps([answer("a")])}, QA),
        ({"text": "a", "label": True, "weight": 0.3, "image": "a.png", "chosen": "yes"}, "<s>[a</s>]"),
        ({"input": "q", "output": "a", "label": 1, "score": 0.2}, "<s>q[a</s>]"),
    ],
)
def test_the_shapes_of_other_trainers(record, expected):
    assert documents(write_lines("a.jsonl", [record])) == [expected]


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"prompt": "q", "completion": "a", "label": False}, "label rates .* preference data"),
        ({"messages": [user("q"), answer("a")], "kto_tag": True}, "kto_tag rates .* preference data"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "chosen and rejected make it preference data"),
        ({"messages": [user("q"), answer("a")], "chosen": [answer("a")], "rejected": [answer("b")]}, "preference"),
        ({"input": {"messages": [user("q")]}, "preferred_output": [1], "non_preferred_output": [2]}, "preference"),
        ({"messages": [user("<image>q"), answer("a")], "images": ["a.png"]}, "it has images"),
        ({"instruction": "<video>q", "output": "a", "videos": ["a.mp4"]}, "it has videos"),
        ({"text": "<audio> a", "audios": ["a.wav"]}, "it has audios"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), answer("a")]}, "message 1: .*image_url"),
        ({"messages": [user("q"), answer("a", weight=0.5)]}, "message 2: weight is 0.5"),
        ({"messages": [user("q") | {"loss": True}, answer("a")]}, "message 1: loss asks for loss on the user's"),
        ({"messages": [user("q"), answer("a", train_detail=[{"begin_offset": 0}])]}, "train_detail"),
        ({"prompt": "q", "completion": "a", "weight": 2}, "weight is 2"),
        ({"prompt": "q", "completion": "a", "reasoning": "t"}, "reasoning would be left out"),
        ({"prompt": "q", "completion": "a", "system": "S"}, "system would be left out"),
        ({"system": "T", "messages": instructed("S")}, "system differs from the system message.*remove one"),
        ({"system_prompt": "T", "messages": instructed("S", "developer")}, "system_prompt differs from the developer"),
        ({"system": "T", "prompt": instructed("S")[:2], "completion": "a"}, "system differs from the system message"),
        ({"system": "S", "system_prompt": "T", "instruction": "q", "output": "a"}, "system_prompt differs from system"),
        ({"input_ids": [1, 5, 6], "labels": [5, 6, -100]}, "do not shift the labels"),
        (
            {"messages": [user("q"), answer("a"), user("r")], "completion": "b"},
            "--src_txt messages --tgt_txt completion",
        ),
        ({"messages": [user("q"), answer("a", mask=True)]}, "message 2: mask may mean"),
        ({"prompt": [user("q"), answer("The sky")], "completion": [answer(" is blue")]}, "make them one message"),
        ({"prompt": str([user("q")]), "completion": str([answer("a")])}, "write it as JSON"),
        ({"prompt": "Translate", "input": "x", "completion": "a"}, "input would be left out"),
        ({"Question": "q", "Complex_CoT": "t", "Response": "a"}, "complex_cot would be left out"),
        ({"question": "q", "answer": "a", "image_path": "a.png"}, "it has image_path"),
        ({"input_ids": [1, 5, 259]}, "input_ids holds 259"),
        ({"input_ids": [1, 5, 6], "labels": [1, 5]}, "labels has 2 items"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(record, said):
    with pytest.raises(InputError, match=f"a.jsonl:1: .*{said}"):
        prepared(write_lines("a.jsonl", [record]))


def test_a_record_of_weight_0_is_dropped_and_counted():
    data = write_lines("a.jsonl", [{"input": "q", "output": said, "weight": n} for n, said in enumerate("ba")])
    assert documents(data) == ["<s>q[a</s>]"]
    assert summary(data).notes == {RecordFate.NO_WEIGHT: 1}


@pytest.mark.parametrize("writer", ["to_parquet", "to_json"])
def test_calls_and_tools_lose_the_nulls_that_a_table_gives_them(writer):
    import pyarrow
    import pyarrow.parquet

    def record(name, key):
        tool = {"name": name, "parameters": {"properties": {key: {"type": "integer"}}}}
        calls = [{"function": {"name": name, "arguments": {key: 1}}}]
        return {"messages": [user("q"), answer("", tool_calls=calls)], "tools": [tool]}

    records = [record("f", "x"), record("g", "y")]
    table = pyarrow.Table.from_pylist(records)
    if writer == "to_parquet":
        pyarrow.parquet.write_table(table, "table.parquet")
    else:
        write_lines("table.jsonl", table.to_pylist())
    assert documents("table.*") == documents(write_lines("a.jsonl", records))
