import pytest

from tests.support.data import documents, prepared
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
