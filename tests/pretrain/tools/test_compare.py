import os
import shutil

import pytest
import sacrebleu
import torch

from launcher.pretrain.tools import text_metrics
from tests.pretrain.model.comparison import plain_model
from tests.support.files import pairs, write, write_lines
from tests.support.training import evaluations, paths
from tests.support.trying import TEMPLATE, Plain, exchange, model_folder, recorded_run

RECORDS = pairs(37)
PAIRS = [(record["input"], record["output"]) for record in RECORDS]
CHATS = [{"messages": exchange(*pair)} for pair in PAIRS]
WORDS = ["rank", "node", "token"]


@pytest.fixture
def scored_texts(monkeypatch):
    """Each model's answers and references."""
    calls = []
    rouge_l = text_metrics.rouge_l
    monkeypatch.setattr(text_metrics, "rouge_l", lambda *texts: calls.append(texts) or rouge_l(*texts))
    return calls


def tuned(run="run", **flags):
    return recorded_run(run, pretrained_model="base", tokenizer_path=None, **{"max_length": 128, **flags})


@pytest.mark.slow
def test_a_base_with_no_template_is_scored_on_the_runs_own_held_out_tokens(fm, scored_texts):
    model_folder("base")
    tuned(data=write_lines("chats.jsonl", CHATS), chat_template=write("t.jinja", TEMPLATE), eval_share=0.3)
    alone = fm("eval", "run", "--max_new_tokens=2", "--json").json
    assert list(alone) == ["step", "loss", "perplexity", "targets", "tasks", "samples", "rouge_l", "bleu"]
    assert alone["loss"] == pytest.approx(evaluations()[6], abs=1e-5)

    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    both = fm("eval", "../base", "run", "--work_dir=../data", "--max_new_tokens=2", "--json").json
    os.chdir("..")
    assert (both["models"][1], both["same_tokens"]) == ({"model": "run", **alone}, True)
    assert both["warnings"] == ["../base is scored with the chat template of run, since it has none."]
    shutil.copy("t.jinja", "base/chat_template.jinja")
    held_out = [(exchange(prompt), f" {answer}") for prompt, answer in PAIRS if f" {answer}" in scored_texts[0][1]]
    assert both["models"][0]["loss"] == pytest.approx(Plain("base").loss(held_out), abs=1e-5)

    table = [line.split() for line in fm("eval", "run", "base", "--samples=0").out.splitlines()]
    losses = [f"{model['loss']:.5g}" for model in reversed(both["models"])]
    assert table[:3] == [["run", "base"], ["step", "6", "-"], ["loss", *losses]]


@pytest.mark.slow
def test_a_share_is_not_passed_off_as_held_out_from_other_models(fm):
    model_folder("base")
    tuned(eval_share=0.1, train_iters=2)
    tuned("all", train_iters=2)
    assert "all may have been trained on records that run held out" in fm("eval", "run", "all", "--samples=0").err
    write("words/chat_template.jinja", TEMPLATE)
    tuned_on_words = recorded_run(
        "w", pretrained_model=model_folder("words", words=WORDS), tokenizer_path=None, eval_share=0.1
    )
    outcome = fm("eval", tuned_on_words, "base")
    assert (outcome.status, "--eval_data" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("records", "other"), [(RECORDS, {"words": WORDS}), (CHATS, {"template": TEMPLATE.replace("> ", ">: ")})]
)
def test_other_tokens_are_told_of_and_still_answer_the_same_records(fm, scored_texts, records, other):
    names = model_folder("a", template=TEMPLATE), model_folder("b", **other)
    command = ["eval", *names, "--eval_data", write_lines("held.jsonl", records), "--max_new_tokens=1"]
    outcome = fm(*command, "--samples=5", "--json")
    assert (outcome.json["same_tokens"], "perplexity of b cannot be compared" in outcome.err) == (False, True)
    ours, theirs = ({text.strip(": ") for text in references} for _, references in scored_texts)
    assert (len(ours), ours) == (5, theirs)
    assert ("ROUGE-L and BLEU cannot" in outcome.err) == (records is CHATS)  # That template adds to each answer.
    if records is RECORDS:
        losses = [model["loss"] for model in outcome.json["models"]]
        assert losses == pytest.approx([Plain(name).loss(PAIRS) for name in names], abs=1e-5)
    limited = fm(*command, "--eval_rows=1")
    assert (limited.status, "--eval_rows none" in limited.err) == (2, True)


def test_all_get_the_length_that_the_shortest_allows(fm):
    names = model_folder("long"), model_folder("short", "gpt2", n_positions=32)
    command = ["eval", *names, "--eval_data", write_lines("held.jsonl", RECORDS), "--samples=0", "--json"]
    outcome = fm(*command)
    assert len({model["targets"] for model in outcome.json["models"]}) == 1
    assert "max_length 32 cuts or drops" in outcome.err
    assert "Pass --max_length 32" in fm(*command, "--max_length=64").err


@pytest.mark.slow
def test_each_record_gets_one_whole_answer_and_bleu_is_of_the_corpus(fm, scored_texts):
    """The longest prompt leaves few of the model's positions, and 19 records do not fill their batches."""
    records = [{"input": f"{n}?", "output": f"{n} is a b c d e f g h i j k l m n o p q"} for n in range(2)]
    data = write_lines("learnt.jsonl", records)
    model_folder("base", "gpt2", n_positions=64, n_layer=1)
    tuned(data=data, max_length=64, batch_size=2, train_iters=100)
    records += [{"input": f"{n}?", "output": f"{n} is a b c d"} for n in range(2, 18)]
    records += [{"input": "x" * 58, "output": "a"}]
    scores = fm("eval", "run", "--eval_data", write_lines("held.jsonl", records), "--json").json

    ((answers, references),) = scored_texts
    by_reference = dict(zip(references, answers, strict=True))
    assert sorted(references) == sorted(record["output"] for record in records)
    plain = Plain(paths().final)
    for record in records[:2]:
        assert by_reference[record["output"]] == record["output"] == plain.answer(record["input"], 50)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(answers, [references]).score)
    assert "64 positions" in fm("generate", "run", "--prompt", "x" * 70).err


@pytest.mark.slow
def test_token_files_are_scored_as_transformers_does_and_only_for_models_that_read_those_ids_alike(fm):
    model_folder("base", words=WORDS)
    model_folder("other", words=WORDS[::-1])
    ids = torch.randint(3, 259, (1, 129), generator=torch.Generator().manual_seed(0))
    ids[0, 5] = 259
    write("val.bin", ids.numpy().astype("<u2").tobytes())
    tuned(eval_data="val.bin")
    scored = fm("eval", "run", "base", "--json").json["models"][1]
    assert scored["loss"] == pytest.approx(plain_model("base")(ids, labels=ids).loss.item(), rel=1e-5)
    assert "evaluation data are token ids" in fm("eval", "run", "other").err
