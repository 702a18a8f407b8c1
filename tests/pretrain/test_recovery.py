"""A real launch whose rank is killed ends with the weights of an unbroken one."""

import pytest

from tests.pretrain.lora.helpers import LORA, save_base
from tests.pretrain.model.comparison import assert_same_tensors
from tests.support.pairs import FLAGS, save_encoder_decoder
from tests.support.processes import processes_of, started, wait_for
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
