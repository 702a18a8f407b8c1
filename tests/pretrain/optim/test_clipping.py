import pytest
import torch

from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.optim.clipping import local_squared_grad_norm


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_norm_of_a_large_gradient_is_that_of_float64(dtype):
    torch.manual_seed(0)
    shapes = [(32768, 256), (4, 30, 20), (100,), (), (0, 8)]  # A rank's shard may be empty.
    parameters = [torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    exact = sum(parameter.grad.double().square().sum().item() for parameter in parameters)
    found = local_squared_grad_norm(parameters, DistributedContext(torch.device("cpu")))
    assert found.item() == pytest.approx(exact, rel=1e-6)
