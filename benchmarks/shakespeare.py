"""nanoGPT's CPU recipe: 0.8M parameters on Tiny Shakespeare, by characters, with the last tenth held out."""

import statistics
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import in_turn, launch, peer, report, spread

PUBLISHED_LOSS = 1.88
OUR_TARGET = 1.75
LENGTH = 64
BATCH = 12
STEPS = 2000
RECIPE = {"batch_size": BATCH, "train_iters": STEPS, "lr": 1e-3, "warmup_iters": 100, "lr_scheduler": "cosine"}
DECAY = {"lr_scheduler": "warmupstabledrop", "drop_iters": 0.6, "lr_floor": 0}
RATES = (1.5e-3, 3e-3, 6e-3)
MUON_TARGET = 1.57
QUICK = {
    "batch_size": 10,
    "train_iters": 700,
    "lr": 2e-3,
    "adam_beta1": 0.7,
    "adam_beta2": 0.99,
    "lr_scheduler": "warmupstabledrop",
    "warmup_iters": 120,
    "drop_iters": 0.6,
    "lr_floor": 0,
}
"""Our settings for reaching the published loss soonest."""


def split(path):
    text = path.read_text()
    cut = int(0.9 * len(text))
    Path("train.txt").write_text(text[:cut])
    Path("held.txt").write_text(text[cut:])
    return text, cut


def ours(**flags):
    """Returns the held-out loss, and the seconds from the launch until it was known. The token cache is cold."""
    files = {"data": "train.txt", "eval_data": "held.txt", "text_unit": "file", "cache_dir": harness.new_run_id()}
    done, lines = launch(config="tiny", max_length=LENGTH, save=False, device="cpu", **files | flags)
    return lines[-1]["eval_loss"], lines[-1]["time"] - done.began


def quality(options):
    split(options.text)
    losses = [ours(**RECIPE, seed=seed)[0] for seed in range(options.repeats)]
    verdict = "met" if max(losses) <= OUR_TARGET else "MISSED"
    print(f"Held-out loss on nanoGPT's budget, over seeds: {spread(losses, 3)}; at most {OUR_TARGET}, {verdict}")


def muon(options):
    """Each optimizer gets the same search, on the tenth before the held-out one, which is then trained on too."""
    text, cut = split(options.text)
    Path("search.txt").write_text(text[: cut * 8 // 9])
    Path("tuning.txt").write_text(text[cut * 8 // 9 : cut])
    for optimizer in ("adamw", "muon"):
        recipe = RECIPE | DECAY | {"optimizer": optimizer}
        tuning = {lr: ours(**recipe | {"lr": lr}, data="search.txt", eval_data="tuning.txt")[0] for lr in RATES}
        best = min(tuning, key=tuning.get)
        losses = [ours(**recipe | {"lr": best}, seed=seed)[0] for seed in range(options.repeats)]
        searched = ", ".join(f"{loss:.3f} at {lr:g}" for lr, loss in tuning.items())
        verdict = "met" if statistics.median(losses) <= MUON_TARGET else "MISSED"
        print(
            f"{optimizer}: held-out loss {spread(losses, 3)}; at most {MUON_TARGET}, {verdict}; tuning gave {searched}"
        )


def time_to_loss(options):
    text, cut = split(options.text)
    alphabet, ids = np.unique(np.frombuffer(text.encode(), np.uint8), return_inverse=True)
    starts = np.random.default_rng(0).integers(0, cut - LENGTH, BATCH * STEPS)
    np.save("rows.npy", ids[starts[:, None] + np.arange(LENGTH)])
    np.save("held.npy", ids[cut:][: (len(ids) - cut) // LENGTH * LENGTH].reshape(-1, LENGTH))
    model = {
        "model_type": "gpt2",
        "vocab_size": len(alphabet),
        "n_positions": LENGTH,
        "n_embd": 128,
        "n_layer": 4,
        "n_head": 4,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    arguments = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": 64,
        "learning_rate": 1e-3,
        "warmup_steps": 100,
        "weight_decay": 0.1,
        "adam_beta2": 0.99,
        "use_cpu": True,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    }

    def trainer():
        done, figures = peer(model=model, rows="rows.npy", held_out="held.npy", arguments=arguments)
        return figures["eval_loss"], figures["time"] - done.began

    seeds = iter(range(options.repeats))
    runs = in_turn(options.repeats, ours=lambda: ours(**QUICK, seed=next(seeds)), trainer=trainer)
    our_losses, our_times = zip(*runs["ours"], strict=True)
    their_losses, their_times = zip(*runs["trainer"], strict=True)
    report(f"Launch to a held-out loss of {PUBLISHED_LOSS}, against Trainer", our_times, their_times, "s", at_most=0.5)
    verdict = "reached" if max(our_losses) <= PUBLISHED_LOSS else "NOT REACHED"
    print(f"  our loss {spread(our_losses, 3)}, {verdict}; Trainer's {spread(their_losses, 3)}")
