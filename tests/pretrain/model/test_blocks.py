import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from launcher.pretrain.model.blocks import compiled
from tests.pretrain.helpers import LLAMA
from tests.support.training import losses, paths, train, trainer


@pytest.fixture
def backend(monkeypatch):
    """Tracing is what can go wrong in our code; generating C++ would take half a minute."""
    counting, real = CompileCounterWithBackend("aot_eager"), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, **_: real(function, backend=counting, dynamic=dynamic)
    )
    return counting


@pytest.mark.slow
@pytest.mark.parametrize("library", ["onednn", "native"])
@pytest.mark.parametrize("rows", [{}, {"packing": False, "max_length": 256}], ids=["full", "short"])
def test_compilation_keeps_the_losses_and_happens_once(rows, library, backend):
    flags = rows | {"eval_share": 0.1}
    fast = train("compiled", **flags, compile=True, matmul_library=library, use_checkpoint=1)
    assert fast == pytest.approx(train(**flags), abs=1e-5)
    assert backend.frame_count == 1


@pytest.mark.slow
def test_a_block_that_attention_breaks_in_two_is_not_compiled_again_for_each_length(backend):
    model = LLAMA | {"model_type": "mistral", "sliding_window": 9}
    run = trainer(model=model, packing=False, max_length=256, batch_size=16, train_iters=10, compile=True)
    graphs = backend.frame_count
    run.train()
    assert backend.frame_count == graphs > 1


def test_code_for_any_length_is_not_tied_to_a_length_that_equals_the_width(backend):
    weight = torch.nn.Parameter(torch.ones(32, 8))
    forward = compiled(lambda hidden: hidden @ weight, any_length=True)
    for tokens in (32, 64, 96):
        assert forward(torch.ones(1, tokens, 32)).shape == (1, tokens, 8)
    assert backend.frame_count == 1


@pytest.mark.slow
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "dropout",
    [{"model": LLAMA | {"attention_dropout": 0.3}}, {"lora_r": 4, "lora_dropout": 0.3}],
    ids=["attention", "lora"],
)
def test_compiled_blocks_drop_what_plain_ones_do(dropout):
    flags = dropout | {"batch_size": 16, "train_iters": 4}
    run = trainer("compiled", **flags, compile=True)
    assert run.speed.choices.compile
    run.train()
    assert losses("compiled", "tokens")[0] < 16 * 64 - 32  # Else no padding could differ.
    train(**flags)
    for key in ("loss", "grad_norm"):
        assert losses("compiled", key) == pytest.approx(losses(key=key), rel=1e-5)


@pytest.mark.slow
def test_generated_code_drops_what_plain_code_does_and_resumes_exactly():
    flags = {"model": {"dropout_p": 0.3}, "batch_size": 16, "save_iters": 3}
    unbroken = train("compiled", **flags, compile=True)
    assert unbroken == pytest.approx(train(**flags), abs=1e-5)
    torch.compiler.reset()
    assert train("resumed", **flags, compile=True, resume=paths("compiled").checkpoints / "3") == unbroken[3:]
