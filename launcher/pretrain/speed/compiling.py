"""Compiling a model's blocks, and keeping the compiled code only if it computes what they do."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from launcher import progress
from launcher.data.sampling.mixture import Batch
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.model.blocks import Forward, compiled
from launcher.pretrain.model.inputs import Collator, MicroBatch
from launcher.pretrain.model.structure import blocks_of
from launcher.pretrain.seeding import seed_generators
from launcher.pretrain.speed.twins import difference, is_sound, problem_of, random_like, worst


def has_dropout(model: ParallelModel, collator: Collator) -> bool:
    """Whether the model draws random numbers in training, under whatever name. Every rank calls this."""
    rng_state = torch.cuda.get_rng_state if model.context.on_gpu else torch.get_rng_state
    before = rng_state()
    _run_blocks(model, collator, collator.collate(Batch.of([])))
    return any(model.context.all_gather(not torch.equal(before, rng_state())))


def compile_if_sound(model: ParallelModel, collator: Collator, batch: MicroBatch, tolerance: float) -> bool:
    """Every rank calls this. The trial is on a real micro-batch, since code may be compiled for one shape.

    Each block is tried alone, on its real input: through a whole model in 16 bits, rounding would grow too large.
    """
    blocks = list(blocks_of(model.hf_model).values())
    plain = [block.forward for block in blocks]
    fast = [compiled(forward, any_length=not collator.fixed_rows) for forward in plain]
    problems: list[str] = []

    def trial(index: int, *args: Any, **kwargs: Any) -> Any:
        if not problems:
            compare = functools.partial(_block_differs, blocks[index], fast[index], plain[index], args, kwargs)
            # A block may have collectives, so all ranks give up at the same one.
            problems.extend(filter(None, model.context.all_gather(problem_of(compare, tolerance))))
        progress.report(phase=progress.COMPILING)
        return plain[index](*args, **kwargs)

    for index, block in enumerate(blocks):
        block.forward = functools.partial(trial, index)
    progress.report(phase=progress.COMPILING)
    _run_blocks(model, collator, batch)
    holds = is_sound("the compiled block", next(iter(problems), None), model.context)
    for block, forward in zip(blocks, fast if holds else plain, strict=True):
        block.forward = forward
    return holds


@torch.no_grad()
def _run_blocks(model: ParallelModel, collator: Collator, batch: MicroBatch) -> None:
    model.run(lambda: model.hf_model.base_model(**collator.model_kwargs(batch)))
    model.reshard()


def _block_differs(block: nn.Module, fast: Forward, plain: Forward, args: tuple[Any, ...], kwargs: Any) -> float:
    """In its output, its input's gradient, or its weights' gradients. Call it where FSDP has gathered the weights."""
    hidden = (args[0] if args else kwargs["hidden_states"]).detach().requires_grad_()
    weights = [weight for weight in block.parameters() if weight.requires_grad]

    def both_passes(forward: Forward) -> list[list[Tensor]]:
        seed_generators(hidden.device, 0)  # For dropout.
        result = forward(hidden, *args[1:], **kwargs) if args else forward(**kwargs | {"hidden_states": hidden})
        output = result if isinstance(result, Tensor) else result[0]
        grads = torch.autograd.grad(output, [hidden, *weights], random_like(output), materialize_grads=True)
        return [[output.detach()], [grads[0]], list(grads[1:])]

    return worst([difference(*pair) for pair in zip(both_passes(fast), both_passes(plain), strict=True)])
