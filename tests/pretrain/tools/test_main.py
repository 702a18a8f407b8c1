import json

import pytest

from launcher.data.tokenizers.base import ByteTokenizer
from launcher.errors import InputError
from launcher.pretrain.tools import main as tools
from launcher.runs.tool_calls import EvalRequest, GenerateRequest
from tests.support.files import write, write_lines
from tests.support.training import entry_args, evaluations, paths, train

ANSWERS = {"0?": "it is one for sure", "1?": "it is two for sure"}
TEMPLATE = (
    "{% for message in messages %}<{{ message.role[0] }}>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def learn_by_heart(records, **flags):
    """Returns what every request about the trained run has."""
    flags = {"data": write_lines("qa.jsonl", records), "eval_data": "qa.jsonl", "batch_size": 1, **flags}
    train(train_iters=120, **flags)
    return {"checkpoints": str(paths().checkpoints), "step": None, "entry_args": entry_args(**flags)}


def answer(run, prompt, chat):
    request = GenerateRequest(**run, prompt=prompt, chat=chat, max_new_tokens=40, temperature=0, top_p=1, seed=0)
    return tools.generate(request).text


@pytest.mark.slow
def test_generate_and_eval_on_a_model_that_has_learnt_its_answers(capfd):
    run = learn_by_heart([{"q": prompt, "a": text} for prompt, text in ANSWERS.items()], src_txt="q", tgt_txt="a")
    assert answer(run, "1?", chat=False) == ANSWERS["1?"]

    capfd.readouterr()
    tools.run_tool(["eval", EvalRequest(**run, samples=10, max_new_tokens=None).model_dump_json()])
    scores = json.loads(capfd.readouterr().out)
    assert (scores["rouge_l"], scores["bleu"], scores["samples"]) == pytest.approx((100, 100, 2))
    assert scores["loss"] == pytest.approx(evaluations()[120], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("has_template", [False, True])
def test_generate_with_chat_asks_as_the_training_data_did(has_template):
    flags = {}
    if has_template:
        ByteTokenizer().save(write("tokenizer/chat_template.jinja", TEMPLATE).parent)
        flags["tokenizer_path"] = "tokenizer"
    chats = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]}
        for prompt, text in ANSWERS.items()
    ]
    run = learn_by_heart(chats, **flags)
    assert {prompt: answer(run, prompt, chat=True).strip() for prompt in ANSWERS} == ANSWERS
    assert answer(run, "1?", chat=False).strip() != ANSWERS["1?"]


def test_a_word_that_names_no_tool_is_refused():
    with pytest.raises(InputError, match="no argument 'train'"):
        tools.run_tool(["train"])
