import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.errors import InputError
from tests.pretrain.helpers import (
    SMALL,
    export,
)
from tests.support.training import paths, train


def test_a_large_export_is_split_into_files(monkeypatch):
    train("whole", train_iters=4)
    monkeypatch.setattr("launcher.pretrain.checkpoint.export_files.MAX_FILE_PARAMETERS", 10_000)
    train(train_iters=4, save_iters=2)
    split = export(step=4)
    whole = AutoModelForCausalLM.from_pretrained(paths("whole").final)
    for folder in (split, paths().final):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert len(set(index["weight_map"].values())) > 2
        assert index["metadata"]["total_size"] == 4 * whole.num_parameters()
        parts = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(parts.state_dict(), whole.state_dict(), atol=0, rtol=0)
    earlier = AutoModelForCausalLM.from_pretrained(export(step=2))
    assert not torch.equal(earlier.lm_head.weight, whole.lm_head.weight)


def test_a_model_with_other_maths_is_not_exported_as_fm9g():
    train(model={"model_type": "gpt2", **SMALL}, train_iters=1)
    with pytest.raises(InputError, match="FM9G has no model with the maths of this gpt2"):
        export(format="fm9g")
