"""Fine-tuning models from the hub: LoRA against TRL with peft, and an encoder-decoder against Seq2SeqTrainer."""

import json
import random
from pathlib import Path

from benchmarks import chats, harness
from benchmarks.harness import MEASURED, in_turn, peak_bytes, report, steady_rate

WARM_UP = 2


def _ours(steps, **flags):
    """Real tokens a second, and the peak of memory in GiB."""
    done, lines = harness.stopped_launch(steps, MEASURED, save=False, inspect_iters=0, **flags)
    return steady_rate(lines, WARM_UP), lines[-1]["memory_gib"] if harness.gpu_name() else peak_bytes(done) / 2**30


def _peer(**settings):
    done, figures = harness.peer(None, MEASURED, "peer_tuning.py", warm_up=WARM_UP, **settings)
    return figures["tokens_per_s"], (figures["gpu_bytes"] or peak_bytes(done)) / 2**30


def _report(title, ours, theirs, at_least):
    (our_rates, our_peaks), (rates, peaks) = zip(*ours, strict=True), zip(*theirs, strict=True)
    report(title, our_rates, rates, "real tokens/s", at_least=at_least)
    report("  Peak memory", our_peaks, peaks, "GiB", at_most=1)


def lora(options):
    """Both train the answers alone, with one template, and with TRL's packing on."""
    rows, steps = (16, 30) if harness.gpu_name() else (1, 8)
    chats.write_chats("chats.jsonl", harness.standard_library_text(400_000), [1 + n % 3 for n in range(2000)])
    model, template = "HuggingFaceTB/SmolLM2-135M", str(chats.template("qwen2_5_training"))
    flags = {"data": "chats.jsonl", "chat_template": template, "max_length": 1024, "batch_size": rows, "lora_r": 16}

    def ours(**more):
        return _ours(steps, pretrained_model=model, **flags, **more)

    def trl(recomputes):
        return _peer(task="lora", model=model, steps=steps, recomputes=recomputes, **flags)

    runs = in_turn(
        options.repeats,
        ours=ours,
        trl=lambda: trl(recomputes=False),
        ours_recomputing=lambda: ours(use_checkpoint=1),
        trl_recomputing=lambda: trl(recomputes=True),
    )
    _report("LoRA, against SFTTrainer with peft", runs["ours"], runs["trl"], at_least=1.3)
    _report("Both recomputing every block", runs["ours_recomputing"], runs["trl_recomputing"], at_least=1.3)


def pairs(options):
    rows, steps = (128, 30) if harness.gpu_name() else (16, 10)
    words, rng = harness.standard_library_text(1_000_000).split(), random.Random(0)
    words = [word for word in words if word.isalpha()]  # T5's tokenizer lacks much of Python's punctuation.

    def text(fewest, most):
        start = rng.randrange(len(words) - most)
        return " ".join(words[start : start + rng.randint(fewest, most)])

    records = [{"input": text(8, 150), "output": text(3, 40)} for _ in range(5000)]
    Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    model = "google-t5/t5-small"
    flags = {"data": "pairs.jsonl", "max_length": 512, "max_target_length": 128, "batch_size": rows}
    runs = in_turn(
        options.repeats,
        ours=lambda: _ours(steps, pretrained_model=model, **flags),
        peer=lambda: _peer(task="pairs", model=model, steps=steps, **flags),
    )
    _report("t5-small, against Seq2SeqTrainer with dynamic padding", runs["ours"], runs["peer"], at_least=1)
