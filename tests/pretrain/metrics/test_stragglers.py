import pytest
import torch

from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.metrics.stragglers import RankTiming, Stopwatch, StragglerDetector

EVEN = [RankTiming("a", 1.0, 0.0), RankTiming("a", 1.1, 0.01), RankTiming("b", 1.0, 0.0)]


@pytest.mark.parametrize(
    ("timing", "reason"),
    [
        (RankTiming("b", seconds_per_token=2.0, data_wait_share=0.0), "computes 1.8 times slower"),
        (RankTiming("b", seconds_per_token=1.0, data_wait_share=0.4), "waits for its data 40% of the time"),
    ],
)
def test_a_steadily_slow_rank_is_named_once_and_a_blip_never(timing, reason):
    context = DistributedContext(torch.device("cpu"))
    detector = StragglerDetector(context, Stopwatch(context))
    slow = [*EVEN[:2], timing]
    windows = [slow, slow, EVEN, slow, slow, slow, slow]
    found = [event for step, timings in enumerate(windows) for event in detector.compare(step, timings)]
    assert [(event.step, event.rank, event.host, event.reason) for event in found] == [(5, 2, "b", reason)]
