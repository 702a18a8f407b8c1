import pytest

from launcher.config.model import ModelSpec
from launcher.errors import InputError
from launcher.pretrain.model.positions import extend_positions
from tests.support.tiny_models import POSITIONS, tiny_config


def extend(model_type):
    config = tiny_config(model_type)
    config.auto_map = {}  # As a model with code of its own has.
    extend_positions(ModelSpec(model_type, config.to_dict()), config, 2 * POSITIONS, trust_remote_code=True)
    return config


def test_a_model_with_its_own_code_is_built_to_see_whether_its_positions_are_weights(monkeypatch):
    monkeypatch.setattr("launcher.config.positions.has_position_table", lambda _: False)
    assert extend("llama").max_position_embeddings == 2 * POSITIONS
    with pytest.raises(InputError, match=f"more than the model's {POSITIONS} positions"):
        extend("gpt2")
