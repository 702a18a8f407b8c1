from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mistral.modeling_mistral import MistralAttention

from launcher.errors import InputError
from launcher.pretrain.model.traits import Isolation
from tests.pretrain.helpers import LLAMA, SMALL, export, first_batch
from tests.pretrain.model.comparison import assert_opens_as_in_transformers, assert_same_tensors
from tests.support import reference
from tests.support.files import write
from tests.support.tiny_models import WINDOW, tiny_model
from tests.support.training import losses, paths, train, trainer

# Each with whether its documents can share a row, and whether the chunked loss fits its head.
FAMILIES = {
    "llama": (LLAMA, True, True),
    "mistral": (LLAMA | {"sliding_window": 5}, True, True),
    "qwen3": (LLAMA, True, True),
    "gemma2": (
        LLAMA | {"sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
        True,
        True,
    ),
    "cohere": (LLAMA | {"eos_token_id": 2}, True, True),
    "phi": (LLAMA, True, False),
    "mixtral": (LLAMA | {"num_local_experts": 3, "router_aux_loss_coef": 0.0}, True, True),
    "gpt2": (SMALL | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, True, True),
    "bloom": (SMALL, False, True),
    "lfm2": (LLAMA | {"layer_types": ["conv", "full_attention"]}, False, True),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_families_match_their_own_loss_and_gradient(family):
    sizes, packs, chunks = FAMILIES[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), attn_implementation="eager")
    model.save_pretrained("model")
    run = trainer(pretrained_model="model", train_iters=1, use_checkpoint=1)
    batch = first_batch(run)
    assert run.objective.traits.isolation is (Isolation.VARLEN if packs else Isolation.UNPACKED)
    assert (run.objective.traits.lm_head is not None) == chunks
    assert (len(batch.document_lengths) > len(batch.row_lengths)) == packs
    assert (run.objective.traits.routing is not None) == (family == "mixtral")
    loss = reference.loss_by_document(batch, lambda ids: model(ids[None]).logits[0])
    loss.backward()
    run.train()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert losses()[0] == pytest.approx(loss.item(), abs=1e-4)
    assert losses(key="grad_norm")[0] == pytest.approx(norm.item(), rel=1e-3)
    # The first step has a rate of 0, so the export is the model that went in.
    ids = torch.arange(3, 20)[None]
    exported = AutoModelForCausalLM.from_pretrained(paths().final, attn_implementation="eager")
    torch.testing.assert_close(exported(ids).logits, model(ids).logits)


def test_the_models_own_masks_give_the_same_losses(monkeypatch):
    usual = train()
    monkeypatch.setattr("launcher.pretrain.model.probe.packing_candidates", lambda *_: [Isolation.POSITION_IDS])
    run = trainer("masks")
    assert run.objective.traits.isolation is Isolation.POSITION_IDS
    run.train()
    assert losses("masks") == pytest.approx(usual, abs=1e-5)


@pytest.mark.parametrize("model_type", ["llama4_text", "doge"])
def test_a_model_that_counts_from_the_rows_start_is_packed_only_in_shorter_rows(model_type):
    tiny_model(model_type).save_pretrained("model")
    run = assert_opens_as_in_transformers("model", max_length=WINDOW - 1)
    assert run.objective.traits.isolation is Isolation.POSITION_IDS


@pytest.mark.parametrize("fault", ["sink", "window"])
def test_what_our_attention_would_pass_over_is_noticed_even_in_16_bits(monkeypatch, fault):
    forward = MistralAttention.forward

    def changed_forward(self, *args, **kwargs):
        if fault == "sink":
            return forward(self, *args, **kwargs, s_aux=torch.zeros(4))
        with monkeypatch.context() as patch:
            patch.setattr(self.config, "sliding_window", None)
            return forward(self, *args, **kwargs)

    monkeypatch.setattr(MistralAttention, "forward", changed_forward)
    run = trainer(model={"model_type": "mistral", **LLAMA, "sliding_window": 20}, precision="bf16")
    assert run.objective.traits.isolation is Isolation.POSITION_IDS


CUSTOM = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class MeanConfig(PreTrainedConfig):
    model_type = "running_mean"

class MeanModel(PreTrainedModel):
    config_class = MeanConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(config.vocab_size, 16)
        self.layers = torch.nn.ModuleList([torch.nn.Linear(16, 16)])
        self.head = torch.nn.Linear(16, config.vocab_size)
        self.post_init()

    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids, position_ids=None, **_):
        x = self.embed(input_ids)
        return CausalLMOutput(logits=self.head(x + 0.1 * self.layers[0](x.cumsum(1))))
"""


def test_a_folder_with_its_own_class_needs_trust_and_its_leak_is_found(monkeypatch, capfd):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    write("custom/mean.py", CUSTOM)
    classes = {"AutoConfig": "mean.MeanConfig", "AutoModelForCausalLM": "mean.MeanModel"}
    write("custom/config.json", {"model_type": "running_mean", "vocab_size": 259, "auto_map": classes})
    with pytest.raises(InputError, match="--trust_remote_code"):
        trainer(model_config="custom")
    curve = train(model_config="custom", trust_remote_code=True, train_iters=20)
    assert "would see each other" in capfd.readouterr().err
    assert curve[-1] < curve[0] - 0.5
    assert_same_tensors(export(), paths().final)
    assert train("more", pretrained_model=paths().final, trust_remote_code=True)[0] < curve[0] - 0.5
