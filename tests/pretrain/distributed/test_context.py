import pytest
import torch

from launcher.config.training import ParallelSettings
from launcher.errors import InputError
from launcher.pretrain.distributed.context import COLLECTIVE_TIMEOUT, init_distributed
from tests.pretrain.ranks import call_on_ranks, on_ranks


def refuse():
    raise InputError("refused", "hint")


def look_around():
    context = init_distributed(ParallelSettings(tp_size=2))
    with pytest.raises(InputError, match="refused"):
        context.run_on_main(refuse)
    timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in context.mesh.get_all_groups()}
    return context.run_on_main(lambda: f"of rank {context.rank}"), timeouts


@on_ranks
def test_all_get_rank_0s_outcome_and_every_group_waits_as_long_as_the_first():
    assert call_on_ranks(2, look_around) == [("of rank 0", {COLLECTIVE_TIMEOUT})] * 2
