"""The fast kernels that a run may use: those that suit its device, and have agreed with their plain twins on it."""

import copy
import functools
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

from launcher.config.training import MatmulLibrary, OptimizerSettings
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.working_copies import WorkingCopies
from launcher.pretrain.model.attention import AttentionCall, AttentionKernels, Documents, varlen_attention
from launcher.pretrain.model.loss import LMHead, LossKernels, chunked_cross_entropy
from launcher.pretrain.model.matmul import LIBRARY_NAMES, apply_library
from launcher.pretrain.optim.adamw import AdamW
from launcher.pretrain.optim.one_pass import SMALLEST_WEIGHT
from launcher.pretrain.speed.twins import (
    TOLERANCES,
    difference,
    is_sound,
    passes_differ,
    problem_of,
    random_inputs,
    random_like,
    worst,
)

OLDEST_FLASH_GPU = (8, 0)
"""Ampere's compute capability."""
HOPPER = 9
# Long enough to cross the kernels' tiles.
TRIAL_LENGTH = 160
TRIAL_DOCUMENTS = (5, 1, TRIAL_LENGTH, 26)
TRIAL_WINDOW = 40
FLOAT8_TOLERANCE = 0.15


def sound_attention(
    calls: tuple[AttentionCall, ...], flash_setting: str, context: DistributedContext
) -> AttentionKernels:
    """Every rank calls this, as it does the other functions here."""

    holds = functools.partial(_attention_holds, calls, context)
    if not context.on_gpu:
        return AttentionKernels(cpu=holds("the CPU's attention kernel", AttentionKernels(cpu=True)))
    has_flash = torch.cuda.get_device_capability() >= OLDEST_FLASH_GPU
    if flash_setting == "none" or not all(context.all_gather(has_flash)):
        return AttentionKernels()
    # FlashAttention-3 takes no dropout, and rounds otherwise in each run.
    suits_third = not any(call.dropout for call in calls) and not torch.are_deterministic_algorithms_enabled()
    if all(context.all_gather(suits_third and _has_flash_3())):
        if is_sound("FlashAttention-3", problem_of(_activate_flash_3, 0), context) and holds(
            "FlashAttention-3", AttentionKernels(flash=True)
        ):
            return AttentionKernels(flash=True)
        restore_flash_attention_impl()
    return AttentionKernels(
        flash=holds("the flash attention kernel", AttentionKernels(flash=True)),
        full_rows=holds("SDPA's kernel for full rows", AttentionKernels(full_rows=True)),
    )


def with_native_attention(
    kernels: AttentionKernels, calls: tuple[AttentionCall, ...], context: DistributedContext
) -> AttentionKernels:
    wanted = replace(kernels, native=True)
    return wanted if _attention_holds(calls, context, "our attention kernel in C++", wanted) else kernels


def _attention_holds(
    calls: tuple[AttentionCall, ...], context: DistributedContext, name: str, kernels: AttentionKernels
) -> bool:
    trials = (functools.partial(_attention_differs, call, kernels, context.device) for call in calls)
    problems = (problem_of(trial, TOLERANCES[call.dtype]) for trial, call in zip(trials, calls, strict=True))
    return is_sound(name, next(filter(None, problems), None), context)


def _has_flash_3() -> bool:
    return torch.cuda.get_device_capability()[0] == HOPPER and bool(importlib.util.find_spec("flash_attn_interface"))


def _activate_flash_3() -> float:
    activate_flash_attention_impl("FA3")
    return 0.0


def _attention_differs(call: AttentionCall, kernels: AttentionKernels, device: torch.device) -> float:
    lengths = (TRIAL_LENGTH,) * 2 if kernels.full_rows else TRIAL_DOCUMENTS
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    heads_and_dims = (call.heads, call.head_dim), (call.kv_heads, call.head_dim), (call.kv_heads, call.value_dim)
    inputs = random_inputs(device, call.dtype, *((1, sum(lengths), *pair) for pair in heads_and_dims))

    def attend(kernels: AttentionKernels, dtype: torch.dtype, window: int | None, dropout: float = 0.0) -> Tensor:
        documents = Documents(bounds, bounds.to(device), TRIAL_LENGTH, kernels)
        q, k, v = (tensor.to(dtype).transpose(1, 2) for tensor in inputs)
        return varlen_attention(
            nn.Module(), q, k, v, documents=documents, dropout=dropout, sliding_window=window, softcap=call.softcap
        )[0]

    if call.dropout:
        attend(kernels, call.dtype, None, call.dropout).sum().backward()  # Its twin would drop others; it has to run.
    # A window that is longer than the rows is none.
    windows = [None, TRIAL_WINDOW] if call.sliding_window else [None]
    fast = functools.partial(attend, kernels, call.dtype)
    plain = functools.partial(attend, AttentionKernels(), torch.float32)  # In 16 bits, SDPA would pick the same kernel.
    return worst(
        [passes_differ(functools.partial(fast, one), functools.partial(plain, one), inputs) for one in windows]
    )


def sound_loss(
    wanted: LossKernels, head: LMHead, vocabulary: int, dtype: torch.dtype, context: DistributedContext
) -> LossKernels:
    if wanted == LossKernels(wanted.chunk_tokens):
        return wanted
    # Compiled code is made for the real vocabulary, and is tuned for as many tokens as it first sees.
    chunk, columns = (512, vocabulary) if context.on_gpu else (24, min(vocabulary, 1001))
    hidden, weight = random_inputs(context.device, dtype, (chunk + 8, 32), (columns, 32))
    targets = torch.arange(len(hidden), device=context.device) * 7919 % columns

    def loss(kernels: LossKernels, dtype: torch.dtype) -> Tensor:
        return chunked_cross_entropy(hidden.to(dtype) / 4, weight.to(dtype), targets, head, kernels)[0]

    fast = functools.partial(loss, replace(wanted, chunk_tokens=chunk), dtype)
    plain = functools.partial(loss, LossKernels(chunk), torch.float32)
    problem = problem_of(lambda: passes_differ(fast, plain, [hidden, weight]), TOLERANCES[dtype])
    return wanted if is_sound("the loss's fast kernel", problem, context) else LossKernels(wanted.chunk_tokens)


def library_is_sound(library: MatmulLibrary, context: DistributedContext) -> bool:
    convert = functools.partial(apply_library, library)
    problem = problem_of(lambda: _linear_differs(convert, torch.float32, context.device), TOLERANCES[torch.float32])
    return is_sound(LIBRARY_NAMES[library], problem, context)


def float8_is_sound(convert: Callable[[nn.Module], object], dtype: torch.dtype, context: DistributedContext) -> bool:
    problem = problem_of(lambda: _linear_differs(convert, dtype, context.device), FLOAT8_TOLERANCE)
    return is_sound("the float8 product", problem, context)


def _linear_differs(convert: Callable[[nn.Module], object], dtype: torch.dtype, device: torch.device) -> float:
    found = []
    for width_in, width_out in ((64, 96), (96, 64)):
        inputs, weight, bias = random_inputs(device, dtype, (2, 24, width_in), (width_out, width_in), (width_out,))
        layer = nn.Linear(width_in, width_out, device="meta")
        layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
        convert(layer)
        plain = functools.partial(nn.functional.linear, inputs, layer.weight, layer.bias)
        found.append(passes_differ(functools.partial(layer, inputs), plain, [inputs, *layer.parameters()]))
    return worst(found)


def one_pass_is_sound(settings: OptimizerSettings, dtype: torch.dtype, context: DistributedContext) -> bool:
    problem = problem_of(lambda: _updates_differ(settings, dtype, context.device), TOLERANCES[torch.float32])
    return is_sound("the compiled optimizer", problem, context)


def _updates_differ(settings: OptimizerSettings, dtype: torch.dtype, device: torch.device) -> float:
    """After three steps, of which the second is skipped."""
    start = nn.Linear(1024, SMALLEST_WEIGHT // 1024, bias=False, device=device)
    changes, stale = [], 0.0
    for is_compiled in (True, False):
        layer = copy.deepcopy(start)
        copies = WorkingCopies(layer, dtype)
        optimizer = AdamW(
            dict(layer.named_parameters()), settings, lambda *_: 1.0, working_copies=copies if is_compiled else None
        )
        for step, grad_dtype in enumerate([dtype, dtype, torch.float32]):  # As micro-batches leave them.
            layer.weight.grad = random_like(layer.weight).roll(step, 0).to(grad_dtype)
            grad_scale, found_inf = torch.tensor([1.0 + step, step == 1], device=device)
            optimizer.step(0.01, grad_scale, found_inf)
        changes.append(layer.weight - start.weight)
        if is_compiled:
            stale = difference([copies.of(layer.weight)], [layer.weight.to(dtype)])
    return worst([difference(changes[:1], changes[1:]), stale])
