"""A real launch whose rank is killed ends with the weights of an unbroken one."""

import pytest

from tests.pretrain.lora.helpers import LORA, save_base
from tests.pretrain.model.comparison import assert_same_tensors
from tests.support.pairs import FLAGS, save_encoder_decoder
from tests.support.processes import processes_of, started, wait_for
from tests.support.tiny_models import tiny_model
from tests.support.training import as_args, losses, paths, small_flags, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lean_starts")]


@pytest.mark.parametrize("kind", ["lora", "encoder-decoder"])
def test_a_killed_fine_tuning_recovers_bit_for_bit(fm, kind):
    if kind == "lora":
        save_base()
        flags = LORA | {"lora_dropout": 0.1}
    else:
        save_encoder_decoder(dropout_rate=0.1)
        flags = FLAGS
    flags = flags | {"train_iters": 150, "save_iters": 10, "lr": 1e-3}
    with started(*as_args(small_flags(**flags))) as launch:
        wait_for(lambda: len(losses()) > 12)
        processes_of("run", rank=0)[0].kill()
        assert launch.wait(200) == 0
    status = fm("status", "run", "--json").json
    assert (status["state"], status["restarts"]) == ("finished", 1)
    assert train("unbroken", **flags) == losses()
    assert_same_tensors(paths().final, paths("unbroken").final)


def test_a_killed_run_with_split_rows_and_experts_recovers_bit_for_bit(fm):
    tiny_model("qwen3_moe", num_hidden_layers=1, num_experts=4).save_pretrained("base")
    flags = {"pretrained_model": "base", "n_gpus": 2, "cp_size": 2, "ep_size": 2, "optimizer": "muon", "lr": 1e-3}
    flags |= {"train_iters": 60, "save_iters": 5}
    with started(*as_args(small_flags(**flags))) as launch:
        wait_for(lambda: len(losses()) > 6)
        processes_of("run", rank=1)[0].kill()
        assert launch.wait(200) == 0
    assert fm("status", "run", "--json").json["restarts"] == 1
    assert fm(*as_args(small_flags("unbroken", **flags))).status == 0
    assert losses("unbroken") == losses()
    assert_same_tensors(paths().final, paths("unbroken").final)
