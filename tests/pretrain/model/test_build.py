import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.errors import InputError
from tests.pretrain.helpers import SMALL
from tests.support.training import trainer


def test_a_hugging_face_config_is_initialised_as_transformers_would():
    sizes = {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4}
    ours = trainer(model={"model_type": "gpt2", **sizes}).model.hf_model
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **sizes))
    for (name, one), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert one.std().item() == pytest.approx(other.std().item(), rel=0.1), name
    assert ours.lm_head.weight is ours.transformer.wte.weight


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"model_type": "whisper"}, {}, "AutoModelForSeq2SeqLM does not open"),
        ({"model_type": "bert", **SMALL, "intermediate_size": 32}, {}, "no causal model"),
        ({"model_type": "nonesuch"}, {}, "Cannot build"),
        ({"model_type": "gpt2", **SMALL, "n_positions": 32}, {}, "--max_length 32"),
        ({"vocab_size": 100}, {}, "259 ids"),
    ],
)
def test_what_cannot_be_trained_is_refused(config, flags, words):
    with pytest.raises(InputError, match=words):
        trainer(model=config, **flags)
