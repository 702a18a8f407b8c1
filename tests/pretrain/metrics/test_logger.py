import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.files import read_lines, sentences, write
from tests.support.training import losses, paths, train


def test_the_console_has_the_first_step_the_last_and_every_log_iters(capfd):
    train(log_iters=4, save=False)
    assert re.findall(r"(?m)^step (\d+)/6", capfd.readouterr().err) == ["1", "4", "6"]
    first_line = read_lines(paths().metrics)[0]
    assert {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s", "time"} <= first_line.keys()


def test_tensorboard_has_the_old_trainers_tags_and_ours():
    sources = [
        {"task_name": name, "path": str(write(f"{name}.txt", "\n".join(sentences(60, seed)))), "abs_weight": 1}
        for seed, name in enumerate(["a", "b"])
    ]
    train(dataset_config=write("mix.json", sources), eval_share=0.2, save=False)
    events = EventAccumulator(str(paths().tensorboard)).Reload()
    assert set(events.Tags()["scalars"]) == {
        *("Loss/train", "Loss/train/a", "Loss/train/b"),
        *("Loss/eval", "Loss/eval/a", "Loss/eval/b", "Perplexity/eval"),
        *("Optimizer/lr", "Optimizer/grad_norm", "Optimizer/scale"),
        *("Speed/tokens_per_s", "Speed/mfu", "Memory/gib"),
    }
    assert [event.value for event in events.Scalars("Loss/train")] == pytest.approx(losses())
