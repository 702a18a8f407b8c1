import random

import pytest
import sentencepiece
from transformers import AutoTokenizer, LlamaTokenizer

from launcher.data.documents import encode_prompt
from launcher.data.tokenizers.base import load_tokenizer
from tests.support.chats import hf_tokenizer, ours, shown, token_documents
from tests.support.data import documents, sentencepiece_model
from tests.support.files import WORDS, write_lines


@pytest.mark.parametrize(
    ("record", "with_bos", "without"),
    [
        ({"text": "Rain."}, "<bos>[Rain.<eos>]", "R[ain.<eos>]"),
        ({"text": "<bos>Rain.<eos>"}, "<bos>[Rain.<eos>]", "<bos>[Rain.<eos>]"),
        ({"text": "<bos><bos>Rain.<eos><eos>\n"}, "<bos>[Rain.<eos>]", "<bos>[<bos>Rain.<eos>]"),
        ({"prompt": "<bos>Sky:", "completion": " grey<eos>"}, "<bos>Sky:[ grey<eos>]", "<bos>Sky:[ grey<eos>]"),
        ({"prompt": "Sky:", "completion": " grey"}, "<bos>Sky:[ grey<eos>]", "Sky:[ grey<eos>]"),
    ],
)
def test_bos_and_eos_stand_once_by_the_tokenizers_own_rule(record, with_bos, without):
    assert shown([record], hf_tokenizer()) == [with_bos]
    assert shown([record], hf_tokenizer(adds_bos=False)) == [without]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_prompt_and_a_bare_tokenizer_json_follow_that_rule_too(adds_bos):
    reference = hf_tokenizer(adds_bos=adds_bos)
    reference.backend_tokenizer.save("bare.json")
    for tokenizer in (ours(reference), load_tokenizer("bare.json")):
        assert encode_prompt("Sky:", tokenizer) == reference("Sky:").input_ids
        assert encode_prompt("<bos>Sky:", tokenizer) == reference("<bos>Sky:", add_special_tokens=False).input_ids


def test_for_fm9gs_tokenizers_the_marks_in_a_text_are_text():
    assert documents(write_lines("a.jsonl", [{"text": "<s>old</s>"}])) == ["<s>[<s>old</s></s>]"]


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_under_sentencepiece_a_row_decodes_to_its_record_and_the_prompt_keeps_its_ids(model_type, as_folder):
    options = {"remove_extra_whitespaces": False, "normalization_rule_name": "identity"}
    name = str(sentencepiece_model(model_type="bpe" if as_folder else model_type, **options))
    own = sentencepiece.SentencePieceProcessor(model_file=name)
    if as_folder:
        LlamaTokenizer.from_pretrained(".", add_bos_token=True).save_pretrained("folder")
        name = "folder"
    encode = AutoTokenizer.from_pretrained(name).encode if as_folder else lambda text: [1, *own.encode(text)]
    dice = random.Random(model_type)
    texts = [f"{n}: " + dice.choice([" ", "\n", ": "]).join(dice.choices(WORDS, k=4)) for n in range(60)]
    cuts = [dice.randint(3, len(text) - 1) for text in texts]
    records = [{"prompt": text[:cut], "completion": text[cut:]} for text, cut in zip(texts, cuts, strict=True)]

    found, _ = token_documents(records, load_tokenizer(name))
    prompts = {own.decode(ids): ids[: bears_loss.index(True)] for ids, bears_loss in found}
    assert prompts == {record["prompt"] + record["completion"]: encode(record["prompt"]) for record in records}
