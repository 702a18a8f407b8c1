import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from launcher.errors import InputError
from launcher.pretrain.network import Isolation
from launcher.pretrain.tools.main import tool_result
from tests.support import reference
from tests.support.files import sentences, write
from tests.support.training import MODEL, evaluations, losses, paths, train, trainer

MUP = {"scale": True, "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 8, "tie_lm_head": True}
FM9G = {
    "plain": {"scale_emb": 12},
    "mup": MUP,
    "depth alone": {"scale_depth": 1.4, "base": 1e6, "eps": 1e-3},
    "biased": {"qkv_bias": True, "activate_fn": "gelu", "num_heads": 6, "num_kv_heads": 3},
}
SMALL = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4} | {
    "initializer_range": 0.2
}
LLAMA = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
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
    "mixtral": (LLAMA | {"num_local_experts": 3}, True, True),
    "gpt2": (SMALL | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, True, True),
    "bloom": (SMALL, False, True),
    "lfm2": (LLAMA | {"layer_types": ["conv", "full_attention"]}, False, True),
}


def first_batch(run):
    return run.data.train.batch(0, run.layout.global_batch_size)


def export(run="run", format="hf", step=None):
    request = {"checkpoints": paths(run).checkpoints, "step": step, "format": format, "precision": None}
    return Path(tool_result("export", request | {"output": f"{run}-{format}-{step}"})["path"])


@pytest.mark.parametrize("variant", FM9G)
def test_fm9g_maths_from_an_old_file_to_both_exports(variant):
    config = MODEL | FM9G[variant]
    weights = reference.random_weights(config)
    torch.save(weights, "old.pt")
    run = trainer(model=config, pretrained_model="old.pt", train_iters=3)
    expected = reference.loss_by_document(first_batch(run), lambda ids: reference.logits(config, weights, ids))
    run.run()
    assert losses()[0] == pytest.approx(expected.item(), abs=1e-5)

    old_form = torch.load(export(format="fm9g") / "fm9g_live_checkpoint-3.pt", weights_only=True)
    assert old_form.keys() == weights.keys()
    assert not any(torch.equal(old_form[name], weights[name]) for name in weights if "project_k.bias" not in name)
    ids = torch.arange(3, 30)
    for folder in (paths().final, export()):
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0]
        torch.testing.assert_close(logits, reference.logits(config, old_form, ids), atol=1e-4, rtol=0)
        assert AutoTokenizer.from_pretrained(folder)("aß").input_ids == [1, 100, 198, 162]


def test_mup_initialisation_and_rates():
    run = trainer(
        model=MUP | {"dim_model": 128, "dim_ff": 256, "qkv_bias": True}, train_iters=1, warmup_iters=0, weight_decay=0
    )
    before = {name: parameter.detach().clone() for name, parameter in run.network.model.named_parameters()}
    assert before["model.embed_tokens.weight"].std() == pytest.approx(0.1, rel=0.03)
    assert before["model.layers.1.mlp.up_proj.weight"].std() == pytest.approx(0.1 / math.sqrt(16), rel=0.03)
    assert before["model.layers.1.self_attn.q_proj.bias"].std() == pytest.approx(0.025, rel=0.4)
    assert (before["model.norm.weight"] == 1).all()
    run.run()
    # Adam's first step moves a weight by its rate.
    for name, parameter in run.network.model.named_parameters():
        rate = 0 if "o_proj.bias" in name else 1e-2 / 16 if "proj.weight" in name else 1e-2
        assert (parameter - before[name]).abs().max().item() == pytest.approx(rate, rel=0.02), name


@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_families_match_their_own_loss_and_gradient(family, capsys):
    sizes, packs, chunks = FAMILIES[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), attn_implementation="eager")
    model.save_pretrained("model")
    run = trainer(pretrained_model="model", train_iters=1, use_checkpoint=1)
    batch = first_batch(run)
    assert (run.network.isolation is not Isolation.UNPACKED, run.network.head is not None) == (packs, chunks)
    assert (len(batch.document_lengths) > len(batch.row_lengths)) == packs
    assert (run.network.isolation is Isolation.OURS) == packs
    assert ("router_aux_loss_coef is not applied" in capsys.readouterr().err) == (family == "mixtral")
    loss = reference.loss_by_document(batch, lambda ids: model(ids[None]).logits[0])
    loss.backward()
    run.run()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert losses()[0] == pytest.approx(loss.item(), abs=1e-4)
    assert losses(key="grad_norm")[0] == pytest.approx(norm.item(), rel=1e-3)
    # The first update has a rate of 0, so the export is the model that went in.
    ids = torch.arange(3, 20)[None]
    exported = AutoModelForCausalLM.from_pretrained(paths().final, attn_implementation="eager")
    torch.testing.assert_close(exported(ids).logits, model(ids).logits)


def test_a_hugging_face_config_is_initialised_as_transformers_would():
    sizes = {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4}
    ours = trainer(model={"model_type": "gpt2", **sizes}).network.model
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **sizes))
    for (name, one), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert one.std().item() == pytest.approx(other.std().item(), rel=0.1), name
    assert ours.lm_head.weight is ours.transformer.wte.weight


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"model_type": "t5"}, {}, "encoder-decoder"),
        ({"model_type": "bert", **SMALL, "intermediate_size": 32}, {}, "no causal model"),
        ({"model_type": "nonesuch"}, {}, "Cannot build"),
        ({"model_type": "gpt2", **SMALL, "n_positions": 32}, {}, "--max_length 32"),
        ({"vocab_size": 100}, {}, "259 ids"),
    ],
)
def test_what_cannot_be_trained_is_refused(config, flags, words):
    with pytest.raises(InputError, match=words):
        trainer(model=config, **flags)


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
    assert train("more", pretrained_model=paths().final, trust_remote_code=True)[0] < curve[0] - 0.5


def test_an_old_checkpoint_folder_gives_weights_and_step(capfd):
    folder = write("data/checkpoints/run/500/fm9g_live_checkpoint-500.log_ckpt", {"iteration": 500}).parent
    write(folder / "fm9g_live_checkpoint-500.rank-0.opt", "")
    torch.save(reference.random_weights(MODEL), folder / "fm9g_live_checkpoint-500.pt")
    train(resume_ckpt=500, only_load_model=0, load_grad=True, train_iters=502)
    assert losses(key="step") == [501, 502]
    assert "optimizer shards and data state cannot be used" in capfd.readouterr().err
    assert train("anew", resume_ckpt=folder, train_iters=1) == losses()[:1]


def test_strict_state_dict(capfd):
    weights = reference.random_weights(MODEL)
    weights["surplus.weight"] = weights.pop("lm_head.weight")
    torch.save(weights, "old.pt")
    with pytest.raises(InputError, match=r"lacks lm_head\.weight and has an extra surplus"):
        trainer(model={}, pretrained_model="old.pt")
    model = trainer(model={}, pretrained_model="old.pt", strict_state_dict=0).network.model
    assert torch.equal(model.model.embed_tokens.weight, weights["input_embedding.weight"])
    assert model.lm_head.weight.std().item() == pytest.approx(0.1, rel=0.05)
    with pytest.raises(InputError, match="does not fit"):
        trainer(model={"dim_ff": 64}, pretrained_model="old.pt", strict_state_dict=0)


def test_a_pickle_that_would_run_code_is_not_loaded():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    torch.save({"a": Trap()}, "old.pt")
    with pytest.raises(InputError, match="not a plain file of tensors"):
        trainer(model={}, pretrained_model="old.pt")
    assert not Path("sprung").exists()


def test_a_large_export_is_split_into_files(monkeypatch):
    train(train_iters=4, save_iters=2)
    monkeypatch.setattr("launcher.pretrain.checkpoint.export.FILE_PARAMETERS", 10_000)
    split = export(step=4)
    assert len(set(json.loads((split / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    whole, parts, earlier = (AutoModelForCausalLM.from_pretrained(f) for f in (paths().final, split, export(step=2)))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert not torch.equal(earlier.lm_head.weight, whole.lm_head.weight)


@pytest.mark.hub
def test_smollm2_has_transformers_own_loss_and_learns(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M")
    write("train.txt", "\n".join(sentences(100)))
    write("held.txt", "\n".join(sentences(12, seed=5)))
    flags = {"data": "train.txt", "eval_data": "held.txt", "tokenizer_path": None, "save": False}
    run = trainer(pretrained_model=name, batch_size=2, train_iters=3, warmup_iters=0, lr=3e-4, **flags)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert len(first_batch(run).document_lengths) > 4
    with torch.no_grad():
        # transformers shifts the labels itself, and averages over each record's targets.
        records = [
            torch.tensor((tokens & 0x7FFFFFFF).tolist())[None]
            for row in (0, 1)
            for tokens in run.data.train.documents(row)
        ]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in records)
        before = reference.loss_by_document(run.data.evaluation.batch(0, 100), lambda ids: model(ids[None]).logits[0])
    run.run()
    assert losses()[0] == pytest.approx(total.item() / sum(ids.numel() - 1 for ids in records), abs=1e-3)
    assert evaluations()[3] < before.item() - 0.3
