"""Our kernels in C++, against torch's own operators in float64."""

import functools
import os
import random
import subprocess
import sys

import pytest
import torch

from launcher.pretrain.model import native
from launcher.pretrain.model.attention_cpu import cpu_attention
from launcher.pretrain.model.loss import LMHead, LossKernels, chunked_cross_entropy, losses_and_grads
from tests.support.files import ROOT

pytestmark = pytest.mark.skipif(not native.suits_processor(), reason="needs AVX2")


def bounds_of(lengths):
    return torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0, dtype=torch.int32)


def attend(tensors, lengths, grad):
    output = cpu_attention(*tensors, bounds_of(lengths), 0.2, True)[0]
    return [output, *torch.autograd.grad(output, tensors, grad)]


@pytest.mark.parametrize("seed", range(20))
def test_attention_has_the_gradients_of_a_masked_row(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    edges = [0, 1, 7, 8, 9, 16, 17, 63, 64, 65, 128]
    lengths = [dice.randrange(1, 400), *dice.sample(edges, 4), dice.randrange(1, 200)]
    heads, head_dim = dice.randint(1, 3), dice.choice([16, 32, 48, 64, 80, 128])
    # Heads first, as a model has them. Large scores make each block's softmax shrink the one before.
    tensors = [(size * torch.randn(heads, sum(lengths), head_dim)).transpose(0, 1) for size in (1 + seed % 4 * 3, 1, 1)]
    tensors = [tensor.requires_grad_() for tensor in tensors]
    grad = torch.randn_like(tensors[0])

    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    mask = (document == document.unsqueeze(1)).tril()
    exact = [tensor.double().transpose(0, 1) for tensor in tensors]
    plain = torch.nn.functional.scaled_dot_product_attention(*exact, mask, scale=0.2).transpose(0, 1).float()
    for ours, expected in zip(
        attend(tensors, lengths, grad), [plain, *torch.autograd.grad(plain, tensors, grad)], strict=True
    ):
        torch.testing.assert_close(ours, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


def laid_out(rows, columns, dice):
    """A random matrix among NaNs, which would spoil a product that read past its edges."""
    is_transposed, step, margin = dice.random() < 0.5, dice.choice([1, 1, 1, 2]), dice.choice([0, 0, 3, 16])
    outer, inner = (columns, rows) if is_transposed else (rows, columns)
    matrix = torch.full((outer + margin, inner * step + margin), torch.nan)[:outer, : inner * step : step].normal_()
    return matrix.T if is_transposed else matrix


@pytest.mark.parametrize("seed", range(10))
def test_a_product_of_any_size_and_layout_is_torchs(seed, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    dice = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1 + seed % 5)
    edges = [0, 1, 2, 5, 6, 7, 8, 13, 14, 15, 16, 17, 63, 64, 65, 128, 255, 256, 257, 512, 513, 704, 1024]
    for _ in range(30):
        rows, depth, columns = (dice.choice([*edges, dice.randrange(1200)]) for _ in range(3))
        left, right = laid_out(rows, depth, dice), laid_out(depth, columns, dice)
        exact = left.double() @ right.double()
        torch.testing.assert_close(native.product(left, right), exact.float(), atol=2e-4, rtol=0)
        memory = torch.ones(rows + 2, columns)
        native.product(left, right, memory[1:-1])
        torch.testing.assert_close(memory[1:-1], (exact + 1).float(), atol=2e-4, rtol=0)
        assert (memory[[0, -1]] == 1).all()


def test_a_nan_in_one_product_spoils_only_its_row_and_no_later_product():
    left, right = torch.ones(13, 300), torch.ones(300, 70)
    left[4, 299] = torch.nan
    assert native.product(left, right).isnan().sum(1).tolist() == [70 * (row == 4) for row in range(13)]
    native.product(left * torch.nan, right * torch.nan)
    assert (native.product(torch.ones(2, 3), torch.ones(3, 5)) == 3).all()


@pytest.mark.parametrize(
    ("right", "total"),
    [(torch.ones(4, 5), None), (torch.ones(3, 5).half(), None), (torch.ones(3, 5), torch.ones(5, 2).T)],
)
def test_a_product_refuses_what_it_would_overrun(right, total):
    with pytest.raises(ValueError, match=r"cannot take|only fp32"):
        native.product(torch.ones(2, 3), right, total)


def test_the_number_of_threads_changes_no_bit(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    tensors = [torch.randn(500, 3, 32, requires_grad=True) for _ in range(3)]
    grad = torch.randn(500, 3, 32)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        logits = grad.flatten(1).clone()
        products = [native.product(logits.T, logits), native.product(logits, logits.T)]
        results.append([*attend(tensors, [300, 1, 199], grad), *native.softmax_in_place(logits), logits, *products])
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("token", [0, 70, 149])
def test_a_nan_reaches_the_output_of_its_own_document_alone(spoiled, token):
    tensors = list(torch.randn(3, 200, 1, 16))
    tensors[spoiled][token, 0, 5] = torch.nan
    output = native.attention(*tensors, bounds_of([150, 50]), 0.2)[0]
    assert output[token if spoiled == 0 else 149].isnan().any()
    assert output[150:].isfinite().all()


@pytest.mark.parametrize("vocabulary", [3, 16, 259, 5000])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("staggered", [False, True])
def test_the_loss_has_autograds_gradients(staggered, softcap, vocabulary):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 6, requires_grad=True) for rows in (10, vocabulary))
    targets = torch.randint(vocabulary, [10])
    head = LMHead(2, softcap)
    plain = torch.nn.functional.cross_entropy(head.logits(hidden, weight).double(), targets, reduction="sum").float()
    ours = chunked_cross_entropy(hidden, weight, targets, head, LossKernels(4, native=True, staggers_logits=staggered))[
        0
    ]
    results = [[loss, *torch.autograd.grad(loss, (hidden, weight))] for loss in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def test_certain_and_hopeless_targets_have_their_exact_losses():
    logits = torch.tensor([[500.0, 0.0, -500.0, -torch.inf]] * 2)
    losses, grads = losses_and_grads(logits, torch.tensor([0, 2]), None, 4, is_native=True)
    assert (losses.tolist(), grads.tolist()) == ([0, 1000], [[0, 0, 0, 0], [1, 0, -1, 0]])


def test_the_softmax_finds_the_largest_logit_in_any_column_of_any_number():
    torch.manual_seed(0)
    for columns in range(1, 200):
        logits = torch.randn(columns, columns).fill_diagonal_(5) - 300  # Below anything that padding could hold.
        expected = logits.double().softmax(1).float(), logits.amax(1, keepdim=True)
        best, _ = native.softmax_in_place(logits)
        torch.testing.assert_close((logits, best), expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [3, 32, 37, 64, 150])
def test_a_logit_that_is_not_finite_spoils_its_loss_and_gradient(columns, number):
    logits = torch.randn(columns + 1, columns)
    logits[:columns].fill_diagonal_(number)
    losses, grads = losses_and_grads(logits, torch.zeros(columns + 1, dtype=torch.long), None, columns, is_native=True)
    assert losses.isfinite().tolist() == grads.isfinite().any(1).tolist() == [False] * columns + [True]


@pytest.mark.parametrize(
    ("key", "bounds"),
    [
        (torch.zeros(9, 2, 16), [0, 10]),
        (torch.zeros(10, 2, 16, dtype=torch.bfloat16), [0, 10]),
        (torch.zeros(10, 2, 16), [0, 11]),
        (torch.zeros(10, 2, 16), [0, 9]),
        (torch.zeros(10, 2, 16), [0, 20, 10]),
    ],
)
def test_no_kernel_is_given_addresses_that_it_would_overrun(key, bounds):
    query = torch.zeros(10, 2, 16)
    with pytest.raises(ValueError, match=r"cannot take|do not cover|only fp32"):
        native.attention(query, key, query, torch.tensor(bounds), 1.0)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the others have run with AVX2")
def test_all_of_this_holds_with_avx2():
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "passed, 1 skipped" in done.stdout
