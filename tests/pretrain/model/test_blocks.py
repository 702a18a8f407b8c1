import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.training import train


@pytest.mark.slow
def test_compilation_keeps_the_losses_and_happens_once(monkeypatch):
    # Tracing is what can go wrong in our code; generating C++ would take half a minute.
    backend, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, dynamic, **_: real(function, backend=backend, fullgraph=True, dynamic=dynamic),
    )
    compiled = train("compiled", compile=True, matmul_library="onednn", use_checkpoint=1, eval_share=0.1)
    assert compiled == pytest.approx(train(eval_share=0.1), abs=1e-5)
    assert backend.frame_count == 1
