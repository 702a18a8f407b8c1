import pytest

from launcher.data.tokenizers.templates import read_templates
from launcher.errors import InputError
from tests.support.chats import SIMPLE, answer, hf_tokenizer, user
from tests.support.files import write, write_lines
from tests.support.training import as_args, small_flags

NAMED = {"default": SIMPLE, "tool_use": "{{ tools }}"}


def saved_folder():
    hf_tokenizer(NAMED).save_pretrained("folder")
    return "folder"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: write("t.jinja", "\ufeff" + SIMPLE), {"default": SIMPLE}),
        (lambda: write("t.txt", "{{ 1 }}\r\n{{ 2 }}".encode("utf-16")), {"default": "{{ 1 }}\n{{ 2 }}"}),
        (lambda: write("chat_template.json", {"chat_template": SIMPLE}), {"default": SIMPLE}),
        (lambda: write("old/tokenizer_config.json", {"chat_template": SIMPLE}).parent, {"default": SIMPLE}),
        (lambda: write("c.json", {"chat_template": [{"name": n, "template": t} for n, t in NAMED.items()]}), NAMED),
        (saved_folder, NAMED),
    ],
)
def test_where_a_template_may_be(make, expected):
    assert read_templates(str(make())) == expected


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: "./none.jinja", "There is no chat template at"),
        (lambda: write("notes.txt", "chatml"), "holds no chat template"),
        (lambda: write("base/tokenizer_config.json", {}).parent, "holds no chat template"),
        (lambda: write("t.json", "{"), "not valid JSON"),
    ],
)
def test_what_is_no_template_is_refused(make, said):
    with pytest.raises(InputError, match=said):
        read_templates(str(make()))


@pytest.mark.hub
def test_a_template_by_its_models_name(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer_config.json"])
    assert "<|im_start|>" in read_templates(name)["default"]


def test_the_setting_replaces_the_template_and_an_edit_is_noticed(fm):
    data = write_lines("chats.jsonl", [{"messages": [user("q"), answer("x")]}])
    flags = as_args(small_flags(data=data, chat_template="t.jinja"))
    for label in "AB":
        write("t.jinja", "{% for m in messages %}" + label + "{{ m.content ~ eos_token }}{% endfor %}")
        assert fm("prepare", *flags, "--json").json["first_row"] == f"{label}q</s>⟦{label}x</s>⟧"


def test_another_trainers_word_in_a_config_stays_a_warning(dry):
    plan = dry(
        "--config", write("c.json", {"pretrain": {"chat_template": "chatml"}}), "--model_config=tiny", "--data=c.json"
    )
    assert any("chat_template 'chatml' is ignored" in warning for warning in plan["warnings"])
    assert "chatml" not in plan["entry_args"]


def test_a_missing_file_is_said_before_the_launch(fm):
    outcome = fm(*as_args(small_flags(chat_template="none.jinja")))
    assert (outcome.status, "There is no chat template at none.jinja" in outcome.err) == (2, True)
    assert "Model:" not in outcome.err
