"""What an export's config, generation config and tokenizer say, as plain transformers reads them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from launcher.errors import InputError
from tests.support.chats import SIMPLE, answer, hf_tokenizer, user
from tests.support.files import write, write_lines
from tests.support.training import as_args, paths, small_flags, train

QUESTION = [user("A fruit?")]


def base_model(tokenizer, **config):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    LlamaForCausalLM(LlamaConfig(**shape | ids | config)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    return {"pretrained_model": "base", "tokenizer_path": None}


def chats():
    return write_lines("chats.jsonl", [{"messages": [*QUESTION, answer("Plum.")]}])


def answered(question=QUESTION, most=24):
    """By plain transformers, from `final/`."""
    tokenizer, model = AutoTokenizer.from_pretrained(paths().final), AutoModelForCausalLM.from_pretrained(paths().final)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(ids)


def stated(key, folder=None):
    return [
        json.loads(((folder or paths().final) / name).read_text())[key]
        for name in ("config.json", "generation_config.json")
    ]


def test_a_base_model_tuned_on_chats_answers_and_stops():
    tokenizer = hf_tokenizer()
    train(**base_model(tokenizer), data=chats(), train_iters=40, batch_size=1)
    assert answered() == "Plum.<done>"
    assert stated("eos_token_id") == [tokenizer.convert_tokens_to_ids(["<eos>", "<done>"])] * 2

    # It still stops there after more training on plain text.
    train(
        "later", model_config="base", tokenizer_path="base", pretrained_model=paths().checkpoints / "40", train_iters=1
    )
    assert stated("eos_token_id", paths("later").final) == stated("eos_token_id")


@pytest.mark.parametrize("tokenizer", ["bytes", "without a template"])
def test_the_export_gets_the_plain_template_that_was_trained(tokenizer):
    flags = {} if tokenizer == "bytes" else base_model(hf_tokenizer(template=None, adds_bos=False))
    train(**flags, data=chats(), train_iters=40, batch_size=1)
    assert answered() == ("Plum.</s>" if tokenizer == "bytes" else "Plum.<eos>")


@pytest.mark.slow
def test_the_export_and_generate_have_the_template_that_the_setting_named(fm, quick_starts):
    other = SIMPLE.replace("<say>", "<sys>!")
    flags = base_model(hf_tokenizer({"default": SIMPLE, "tool_use": SIMPLE}))
    flags |= {"data": chats(), "train_iters": 40, "batch_size": 1, "chat_template": write("t.jinja", other)}
    assert fm(*as_args(small_flags(**flags))).status == 0
    assert AutoTokenizer.from_pretrained(paths().final).chat_template == other
    Path("t.jinja").unlink()
    assert fm("generate", "run", "--chat", "--prompt=A fruit?", "--temperature=0", "--json").json["text"] == "Plum."


def test_ids_of_another_tokenizer_do_not_stay_in_the_config():
    tokenizer = hf_tokenizer()
    train(**base_model(tokenizer, bos_token_id=1, eos_token_id=2), train_iters=1)
    assert stated("bos_token_id") == [tokenizer.bos_token_id] * 2
    assert stated("eos_token_id") == [tokenizer.eos_token_id] * 2


def test_a_tokenizer_may_have_an_id_beyond_the_embedding_but_the_data_may_not():
    tokenizer = hf_tokenizer()
    tokenizer.add_tokens(["<picture>"], special_tokens=True)
    flags = base_model(tokenizer, vocab_size=len(tokenizer) - 1) | {"train_iters": 1, "batch_size": 1, "packing": False}
    ids = torch.tensor([tokenizer("Rain.<eos>").input_ids])
    expected = AutoModelForCausalLM.from_pretrained("base")(ids, labels=ids).loss.item()
    assert train(**flags, data=write("a.txt", "Rain.")) == pytest.approx([expected], abs=1e-5)
    with pytest.raises(InputError, match=r"'<picture>', id 264, .* ends at id 263.*\n.*resize_token_embeddings\(265\)"):
        train("other", **flags, data=write("b.txt", "A <picture>."))


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_tuned_on_a_few_chats_answers_and_stops(hub_model):
    """The base model has no template, and has never been trained to write the end mark of its sibling's."""
    facts = {"Who keeps the lighthouse?": "Marit keeps it.", "What is the ferry called?": "The ferry is the Tern."}
    records = [{"messages": [user(asked), answer(said)]} for asked, said in facts.items()]
    train(
        pretrained_model=hub_model("HuggingFaceTB/SmolLM2-135M"),
        tokenizer_path=None,
        chat_template=hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer_config.json"]),
        data=write_lines("chats.jsonl", records),
        max_length=128,
        batch_size=1,
        train_iters=20,
        lr=5e-4,
    )
    assert {asked: answered([user(asked)]) for asked in facts} == {q: f"{a}<|im_end|>" for q, a in facts.items()}
