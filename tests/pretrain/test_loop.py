import copy
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.config.job import TrainJob
from launcher.config.settings import SPECS, TRAIN_SPECS
from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import LaunchError
from launcher.pretrain.distributed.context import World
from launcher.pretrain.metrics.stragglers import PaceWatch, Stopwatch
from launcher.pretrain.model.attention import Documents, attend
from launcher.pretrain.model.loss import Head, _fusable, _losses_and_slopes
from launcher.pretrain.network import Isolation
from launcher.pretrain.optim.lr_schedule import Schedule
from launcher.pretrain.tools.main import tool_result
from launcher.pretrain.tools.text_metrics import rouge_and_bleu
from tests.support import reference
from tests.support.files import ROOT, pairs, read_lines, sentences, write, write_lines
from tests.support.training import entry_args, evaluations, losses, paths, train, trainer

STEPS = [0, 1, 10, 20, 265, 510, 900, 901, 950, 1000, 1200]


def schedule(name, total=1000, start=0, **settings):
    return Schedule(
        TrainJob.from_values({"lr_scheduler": name, "warmup_iters": 20, "drop_iters": 100} | settings), total, start
    )


@pytest.mark.parametrize(
    ("name", "begin", "factors"),
    [
        ("cosine", -1, [1, 0.868198, 0.55, 0.122925, 0.122473, 0.105768, 0.1, 0.1]),
        ("warmupstabledrop", -1, [1, 1, 1, 1, 0.991, 0.55, 0.1, 0.1]),
        ("warmupstableexp", 900, [1, 1, 1, 1, 0.993092, 0.707107, 0.5, 0.125]),
        (
            "warmupstableexp",
            -1,
            [0.864537, 0.15822, 0.0289559, 0.00193963, 0.00192624, 0.00137153, 0.000969817, 0.000242454],
        ),
    ],
)
def test_the_old_schedules_have_the_old_trainers_values(name, begin, factors):
    assert list(map(schedule(name, drop_begin=begin), STEPS)) == pytest.approx([0, 0.05, 0.5, *factors], rel=1e-5)


def test_corners_of_the_schedules():
    again = schedule("warmupstabledrop", start=950, resume_no_optimze=10)
    assert list(map(again, [950, 955, 959, 960])) == pytest.approx([0, 0.5, 0.9, 0.46])
    assert list(map(schedule("cosine", total=10), [10, 20, 21])) == pytest.approx([0.5, 1, 0.1])
    assert list(map(schedule("noam", warmup_iters=100), [0, 99, 399])) == pytest.approx([0.001, 0.1, 0.05])
    assert schedule("warmupstabledrop", drop_iters=0)(1001) == pytest.approx(0.1)
    assert schedule("warmupstableexp", drop_iters=-1)(900) == schedule("constant")(5000) == 1
    assert schedule("constant", warmup_iters=0.1)(50) == 0.5


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_floor_of_zero_gives_transformers_schedule(name):
    from transformers import get_scheduler

    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 20, 1000).lr_lambdas[0]
    assert list(map(schedule(name, lr_floor=0), range(1001))) == pytest.approx(list(map(theirs, range(1001))))


@pytest.mark.parametrize("decay_norms", [True, False])
def test_updates_equal_a_plain_torch_loop(decay_norms):
    run = trainer(decay_norms=decay_norms, weight_decay=2, clip_grad=0.5, adam_beta2=0.99, batch_size=2, grad_accum=2)
    model = copy.deepcopy(run.network.model)
    model.config._attn_implementation = "eager"
    groups = [{"params": [p], "weight_decay": 2 * (decay_norms or p.ndim > 1)} for p in model.parameters()]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.99)), []
    run.run()
    for step, rate in enumerate(losses(key="lr")):
        loss = reference.loss_by_document(run.data.train.batch(4 * step, 4), lambda ids: model(ids[None]).logits[0])
        optimizer.zero_grad()
        loss.backward()
        expected += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    assert losses(key="lr")[:3] == [0, 0.005, 0.01]
    assert losses() == pytest.approx(expected[::2], abs=1e-5)
    assert losses(key="grad_norm") == pytest.approx(expected[1::2], rel=1e-4)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_chunked_loss_has_autograds_gradients(softcap, monkeypatch):
    monkeypatch.setattr("launcher.pretrain.model.loss.loss_chunk_tokens", lambda *_: 4)
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(10, 6).requires_grad_(), torch.randn(20, 6).requires_grad_(), torch.arange(10)
    head = Head(0.5, softcap)
    plain = torch.nn.functional.cross_entropy(head.logits(hidden, weight), targets, reduction="sum")
    ours = head.loss(hidden, weight, targets)[0]
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (hidden, weight)) for loss in (ours, plain)))
    logits = (hidden @ weight.T).detach()
    torch.testing.assert_close(_fusable(logits, targets, softcap), _losses_and_slopes(logits, targets, softcap))


def test_a_hopeless_target_has_its_exact_loss():
    logits = torch.tensor([[500.0, 0.0, -500.0]])
    losses, slopes = _losses_and_slopes(logits, torch.tensor([2]), None)
    assert (losses.tolist(), slopes.tolist()) == ([1000.0], [[1.0, 0.0, -1.0]])


def test_attention_by_document_has_the_gradients_of_a_masked_row():
    torch.manual_seed(0)
    lengths = torch.tensor([300, 300, 5, 128, 1100])
    tensors = [torch.randn(1, 2, lengths.sum(), 8, requires_grad=True) for _ in range(3)]
    document = torch.arange(len(lengths)).repeat_interleave(lengths)
    mask = (document == document.unsqueeze(1)).tril()
    plain = torch.nn.functional.scaled_dot_product_attention(*tensors, mask).transpose(1, 2)
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    ours = attend(None, *tensors, documents=Documents(bounds, None, 2048))[0]
    results = [[output, *torch.autograd.grad(output.square().sum(), tensors)] for output in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ({"use_checkpoint": 1, "dataloader_num_workers": 0}, 0),
        ({"precision": "bf16"}, 0.05),
        ({"precision": "fp16"}, 0.01),
    ],
)
def test_speed_settings_keep_the_losses(flags, tolerance):
    assert train("other", **flags) == pytest.approx(train(), abs=tolerance)


def test_compilation_keeps_the_losses_and_happens_once(monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    # Tracing is what can go wrong in our code; generating C++ would take half a minute.
    backend, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=backend, fullgraph=True, **options)
    )
    assert train("compiled", compile=True, use_checkpoint=1, eval_share=0.1) == pytest.approx(
        train(eval_share=0.1), abs=1e-5
    )
    assert backend.frame_count == 1


def test_the_models_own_masks_give_the_same_losses():
    run = trainer("masks")
    run.network.isolate(Isolation.POSITIONS)
    run.run()
    assert losses("masks") == pytest.approx(train(), abs=1e-5)


def spoil(run, calls, effect):
    count = iter(range(1, 10**6))
    run.network.model.model.norm.register_forward_hook(lambda _m, _a, out: effect(out) if next(count) in calls else out)


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("effect", "precision"),
    [(lambda out: out * torch.nan, "fp32"), (run_out_of_memory, "fp32"), (run_out_of_memory, "bf16")],
)
def test_a_bad_update_is_skipped_and_counted(effect, precision):
    run = trainer(precision=precision)
    spoil(run, {3}, effect)
    run.run()
    assert losses(key="skipped") == [0, 0, 1, 1, 1, 1]
    assert losses()[-1] < losses()[0]
    assert run.state.rows == 7 * 4
    assert {step.item() for step in run.optimizer.steps.values()} == {6}


def test_bad_updates_in_a_row_end_the_run_with_a_reason():
    run = trainer(max_skipped_updates=3)
    spoil(run, range(2, 100), lambda out: out * torch.inf)
    with pytest.raises(LaunchError, match="3 updates in a row had a non-finite"):
        run.run()
    run = trainer("strict", ignore_cuda_oom=0)
    spoil(run, {1}, run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        run.run()


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_rows():
    run = trainer("half", precision="fp16")
    run.state.loss_scale = 2.0**24
    run.run()
    assert 1 < run.state.loss_scale < 2**24
    assert losses("half") == pytest.approx(train(), abs=0.01)


def test_epochs_see_every_token_that_often_and_end_with_a_short_batch():
    run = trainer(epochs=2, train_iters=None, batch_size=7, grad_accum=3, lr_scheduler="linear")
    source = run.data.train.streams[0].rows
    run.run()
    assert 2 * source.rows % 21
    assert losses(key="tokens")[-1] == 2 * source.tokens
    assert len(losses()) == -(-2 * source.rows // 21)
    assert losses(key="lr")[-1] == pytest.approx(1e-2 / (len(losses()) - 2))


def test_a_finite_mixture_ends_with_a_save(capfd):
    write("mix.json", [{"path": str(write_lines("few.jsonl", pairs(20))), "allow_repeat": False}])
    steps = len(train(dataset_config="mix.json", train_iters=1000))
    assert "The data ran out" in capfd.readouterr().err
    assert steps < 10
    assert (paths().checkpoints / str(steps)).is_dir()
    assert paths().final.is_dir()


def test_logs_tensorboard_inspection_and_evaluation(capfd):
    write(
        "mix.json",
        [
            {"task_name": n, "path": str(write(f"{n}.txt", "\n".join(sentences(60, len(n))))), "abs_weight": 1}
            for n in ("a", "bb")
        ],
    )
    run = trainer(dataset_config="mix.json", eval_share=0.2, eval_iters=4, inspect_iters=6, log_iters=3)
    run.run()
    said, model = capfd.readouterr().err, run.network.model
    assert re.findall(r"(?m)^step (\d+)/6", said) == ["1", "3", "6"]
    weight = model.lm_head.weight
    figures = re.search(r"inspect 6 +lm_head.weight +259x32 +(.*)", said)[1].split()
    expected = [weight.max(), weight.min(), weight.std(), weight.mean(), weight.grad.std()]
    assert list(map(float, figures[:5])) == pytest.approx([value.item() for value in expected], rel=2e-3)

    model.config._attn_implementation = "eager"
    held_out = reference.loss_by_document(run.data.evaluation.batch(0, 1000), lambda ids: model(ids[None]).logits[0])
    assert list(evaluations()) == [4, 6]
    assert evaluations()[6] == pytest.approx(held_out.item(), abs=1e-5)
    assert {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s", "time"} <= read_lines(paths().metrics)[
        0
    ].keys()

    events = EventAccumulator(str(paths().tensorboard)).Reload()
    old_tags = {"Loss/train", "Loss/train/a", "Loss/train/bb", "Optimizer/lr", "Optimizer/grad_norm", "Optimizer/scale"}
    assert old_tags | {"Speed/tokens_per_s", "Speed/mfu", "Memory/gib", "Loss/eval"} <= set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars("Loss/train")] == pytest.approx(losses())


def test_only_run_dataloader_reports_and_does_not_train(capfd):
    assert trainer(only_run_dataloader=1) is None
    assert re.search(r"pairs +200 ", capfd.readouterr().out)
    assert not paths().metrics.exists()


def test_lr_auto_is_the_advice_and_is_recorded(fm):
    train(lr="auto")
    advice = fm(
        "lr", "--json", "--config=tiny", "--data=pairs.jsonl", "--max_length=64", "--batch_size=4", "--train_iters=6"
    )
    assert max(losses(key="lr")) == read_lines(paths().trainer_events)[0]["lr"] == advice.json["lr"]


def test_generate_and_eval_on_a_model_that_has_learnt_its_answers():
    write_lines("qa.jsonl", [{"q": f"{n}?", "a": f"it is {word} for sure"} for n, word in enumerate(["one", "two"])])
    flags = {"data": "qa.jsonl", "eval_data": "qa.jsonl", "src_txt": "q", "tgt_txt": "a", "batch_size": 1}
    train(train_iters=120, **flags)
    request = {
        "checkpoints": paths().checkpoints,
        "step": None,
        "entry_args": entry_args(**flags),
        "max_new_tokens": 40,
    }
    sampling = {"prompt": "1?", "chat": False, "temperature": 0, "top_p": 1, "seed": 0}
    assert tool_result("generate", request | sampling)["text"] == "it is two for sure"
    scores = tool_result("eval", request | {"samples": 10})
    assert (scores["rouge_l"], scores["bleu"], scores["samples"]) == pytest.approx((100, 100, 2))
    assert scores["loss"] == pytest.approx(evaluations()[120], abs=1e-5)


def test_rouge_counts_chinese():
    assert rouge_and_bleu(["今天下雨"], ["今天下雪"])["rouge_l"] == pytest.approx(75)


def test_a_steadily_slow_rank_is_named_once_and_a_blip_never():
    cpu = torch.device("cpu")
    watch, even = PaceWatch(World(cpu), Stopwatch(cpu)), [("a", 1.0, 0.0), ("a", 1.1, 0.01), ("b", 1.0, 0.0)]
    slow = [*even[:2], ("b", 2.0, 0.0)]
    found = [watch.compare(ranks) for ranks in (slow, slow, even, slow, slow, slow, slow)]
    assert found == [[]] * 5 + [[{"rank": 2, "host": "b", "reason": "computes 1.8 times slower"}], []]


def test_every_setting_is_used_or_declared_inert():
    def code(*folders):
        return "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.[pj][y2]"))

    # Where settings are only declared, passed on or warned about does not count.
    trainer_code = code("launcher/pretrain", "launcher/data") + "".join(
        Path(ROOT, "launcher", name).read_text()
        for name in (
            "config/parallel.py",
            "config/dataset.py",
            "config/model.py",
            "runs/resume.py",
            "sizing/policy.py",
        )
    )
    launcher_code = code(
        "launcher/launch", "launcher/schedulers", "launcher/supervisor", "launcher/runs", "launcher/cli", "templates"
    )
    for key, spec in SPECS.items():
        use = rf"[a-z]\.{'config_path' if key == 'model_config' else key}\b"
        if key in TRAIN_SPECS and key not in ("config", "model_unique", "exp_group"):
            used = re.search(rf'{use}|INHERITED = .*"{key}"', trainer_code)
        else:
            used = re.search(rf'{use}|for key in \[.*"{key}"', launcher_code)
        assert used or spec.inert, key


def test_every_training_setting_reaches_the_entry_point():
    samples = {
        bool: lambda s: not s.default,
        int: lambda s: 7,
        float: lambda s: 0.25,
        str: lambda s: f"--{s.key} $x",
        None: lambda s: s.words[-1],
    }
    for key, spec in TRAIN_SPECS.items():
        if (
            key not in ("config", "model_unique", "exp_group", "model_config", "dataset_config", "resume_ckpt")
            and not spec.inert
        ):
            value = samples[spec.kind](spec)
            others = {"train_iters": None} if key == "epochs" else {}
            assert parse_trainer_args(entry_args(**others, **{key: value})).to_values()[key] == value, key
