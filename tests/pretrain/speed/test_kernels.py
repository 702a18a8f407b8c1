"""A fast path that is wrong, or fails, gives way to its plain twin."""

from unittest.mock import Mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from launcher.pretrain.model import attention, float8, loss, matmul, native
from launcher.pretrain.optim import adamw, one_pass
from launcher.pretrain.speed import choosing, compiling, kernels
from tests.pretrain.helpers import stop_after
from tests.support.processes import fmlaunch
from tests.support.training import as_args, losses, paths, small_flags, train, trainer


class WrongBackwards(torch.autograd.Function):
    @staticmethod
    def forward(_, tensor):
        return tensor.clone()

    @staticmethod
    def backward(_, grad):
        return grad * 1.3


def fail(_):
    raise RuntimeError("no kernel image is available")


FAULTS = {
    "forwards": lambda out: out * 1.3,
    "backwards": WrongBackwards.apply,
    "nan": lambda out: out * torch.nan,
    "fails": fail,
}


def spoiled(function, fault):
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        return (fault(result[0]), *result[1:]) if isinstance(result, tuple) else fault(result)

    return call


@pytest.fixture
def uncompiled_optimizer(monkeypatch):
    """The same arithmetic, for every matrix of a small model."""
    monkeypatch.setattr(compiling, "compiled", lambda forward, any_length: forward)
    monkeypatch.setattr(one_pass, "_compiled_update", lambda: one_pass._update)
    for module in (adamw, kernels):
        monkeypatch.setattr(module, "SMALLEST_WEIGHT", 1024)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("path", ["the CPU's attention kernel", "oneDNN", "the compiled block", "the float8 product"])
def test_a_spoiled_path_is_replaced(path, fault, monkeypatch, capfd):
    common = {"train_iters": 3, "matmul_library": "torch", "save": False}
    expected = train("plain", **common)
    assert "plain code" not in capfd.readouterr().err
    owner, name, flags = {
        "the CPU's attention kernel": (attention, "cpu_attention", {}),
        "oneDNN": (matmul.LibraryLinear, "forward", {"matmul_library": "onednn"}),
        "the compiled block": (compiling, "compiled", {"compile": True}),
        "the float8 product": (float8.TrainingFloat8Linear, "forward", {"float8": True}),
    }[path]
    if name == "compiled":
        monkeypatch.setattr(owner, name, lambda forward, any_length: spoiled(forward, FAULTS[fault]))
    else:
        monkeypatch.setattr(owner, name, spoiled(getattr(owner, name), FAULTS[fault]))
    assert train(**common | flags) == pytest.approx(expected, abs=1e-5)
    assert f"warning: {path} {'fails here (no kernel' if fault == 'fails' else 'differs'}" in capfd.readouterr().err


def test_a_wrong_gradient_of_the_head_is_noticed(monkeypatch, capfd):
    expected = train("plain", matmul_library="torch")
    sound = matmul.add_weight_grad
    monkeypatch.setattr(
        matmul, "add_weight_grad", lambda library, *rest: sound(library, *rest) * (1 if library == "torch" else 1.3)
    )
    assert train(matmul_library="onednn") == pytest.approx(expected, abs=1e-4)
    assert "the loss's fast kernel differs" in capfd.readouterr().err


@pytest.mark.skipif(not native.suits_processor(), reason="needs AVX2")
@pytest.mark.parametrize(
    ("owner", "name", "path"),
    [
        (native, "attention", "our attention kernel in C++"),
        (native, "attention_backward", "our attention kernel in C++"),
        (loss, "softmax_in_place", "the loss's fast kernel"),
        (native, "product", "our product in C++"),
    ],
    ids=["attention", "its gradient", "softmax", "product"],
)
def test_a_compiled_run_takes_the_kernels_in_cpp_unless_they_are_spoiled(owner, name, path, monkeypatch, capfd):
    monkeypatch.setattr(compiling, "compiled", lambda forward, any_length: forward)
    flags = {"train_iters": 3, "save": False, "model": {"dim_head": 16}}
    expected = train("plain", **flags)
    flags["matmul_library"] = "native"
    run = trainer("sound", **flags, compile=True)
    watched = Mock(wraps=getattr(owner, name))
    monkeypatch.setattr(owner, name, watched)
    run.train()
    assert watched.call_count >= 3
    assert losses("sound") == pytest.approx(expected, abs=1e-5)
    assert "plain code" not in capfd.readouterr().err

    monkeypatch.setattr(owner, name, spoiled(watched, FAULTS["forwards"]))
    assert train(**flags, compile=True) == pytest.approx(expected, abs=1e-5)
    assert f"warning: {path} differs" in capfd.readouterr().err


@pytest.mark.slow
def test_without_a_compiler_the_run_goes_on(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    done = fmlaunch(*as_args(small_flags(compile=True)))
    assert "the compiled block fails here" in done.stderr
    assert losses() == pytest.approx(train("plain"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", [{}, {"tie_lm_head": True}], ids=str)
def test_working_copies_train_as_fsdp_does(precision, model, monkeypatch):
    flags = {
        "model": model,
        "precision": precision,
        "grad_accum": 3,
        "use_checkpoint": 1,
        "eval_share": 0.1,
        "eval_iters": 2,
    }
    with_copies = trainer(**flags)
    assert with_copies.model.working_copies
    with_copies.train()
    monkeypatch.setattr(choosing.SpeedChooser, "_own_memory", lambda _: 0)
    with_fsdp = trainer("fsdp", **flags)
    assert isinstance(with_fsdp.model.root, FSDPModule)
    with_fsdp.train()
    assert losses() == losses("fsdp")


@pytest.mark.usefixtures("uncompiled_optimizer")
def test_the_one_pass_optimizer_makes_torchs_update_and_resumes_exactly(monkeypatch):
    flags = {"precision": "fp16", "compile": True, "weight_decay": 1, "inspect_iters": 1}
    run = trainer("one-pass", **flags)
    assert run.optimizer.working_copies
    run.train()
    stop_after(3, monkeypatch, **flags)
    assert train(**flags) == losses("one-pass")
    monkeypatch.setattr(kernels, "one_pass_is_sound", lambda *_: False)
    assert train("torchs", **flags) == pytest.approx(losses("one-pass"), abs=2e-3)

    def head_gradient_std(name):
        lines = (paths(name).logs / "inspect.txt").read_text().splitlines()
        return float(next(line for line in lines if line.startswith("inspect 1  lm_head")).split()[-2])

    assert head_gradient_std("one-pass") == pytest.approx(head_gradient_std("torchs"), rel=1e-3)


@pytest.mark.usefixtures("uncompiled_optimizer")
def test_a_wrong_optimizer_is_replaced(monkeypatch, capfd):
    monkeypatch.setattr(one_pass, "EPSILON", 0.1)
    assert not trainer(precision="bf16", compile=True).optimizer.working_copies
    assert "the compiled optimizer differs" in capfd.readouterr().err
