"""What `auto` chooses, and that a run keeps it."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import InputError, LaunchError
from launcher.pretrain.build import build_trainer
from launcher.pretrain.model import native
from launcher.pretrain.speed import choosing, compiling, timing
from launcher.runs.speed import SpeedRecord
from launcher.sizing.memory import estimate_memory
from tests.pretrain.helpers import LLAMA, spoil, stop_after
from tests.pretrain.ranks import call_on_ranks, on_ranks
from tests.support.files import ROOT, write
from tests.support.training import entry_args, losses, paths, train, trainer

AUTO = {"use_checkpoint": None, "compile": None}
LONG = {"train_iters": 10**9, "data": "long.txt"}


@pytest.fixture(autouse=True)
def own_machine(monkeypatch):
    """With no timing yet, and a compiler that takes no time."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("user-cache"))
    monkeypatch.setattr(compiling, "compiled", lambda forward, any_length: forward)
    write("long.txt", "\n".join(f"{number:062d}" for number in range(200)))


def set_memory(monkeypatch, size):
    monkeypatch.setattr(choosing.SpeedChooser, "_own_memory", lambda _: size)


def set_rates(monkeypatch, **rates):
    monkeypatch.setattr(timing, "_time_alone", lambda _, libraries: {name: rates.get(name, 1.0) for name in libraries})


def test_only_the_bundled_entry_point_gets_auto(dry, fm):
    def value(args, flag):
        return args[args.index(flag) + 1]

    ours = dry("--config=8b")["entry_args"]
    assert (value(ours, "--use_checkpoint"), value(ours, "--compile")) == ("auto", "auto")
    other = ["--config=8b", "--entry", write("train.py", "")]
    assert value(dry(*other)["entry_args"], "--use_checkpoint") == "1"
    assert value(dry(*other, "--use_checkpoint=none")["entry_args"], "--use_checkpoint") == "0"
    assert "--compile" not in dry(*other)["entry_args"]
    assert "needs the bundled entry point" in fm("--dry-run", *other, "--use_checkpoint=selective").err


@pytest.mark.slow
def test_blocks_are_recomputed_as_memory_requires_and_no_loss_changes(monkeypatch, capfd):
    flags = AUTO | {"model": {"num_layers": 6}, "batch_size": 16}
    roomy = trainer("roomy", **flags)
    roomy.train()
    assert "use_checkpoint auto: none; that takes about" in capfd.readouterr().err
    chooser = roomy.speed.chooser
    for count, words in ((2, "selective, 2 of 6 blocks"), (6, "full")):
        workload = chooser.workload(chooser.known_shape, roomy.speed.choices.changed(recomputed_blocks=count))
        set_memory(monkeypatch, max(estimate_memory(workload).range) if count < 6 else 0)
        run, passes = trainer(f"tight{count}", **flags), []
        for block in run.model.hf_model.model.layers:
            block.input_layernorm.register_forward_hook(
                lambda *_, passes=passes: passes.append(torch.is_grad_enabled())
            )
        run.train()
        assert sum(passes) == 6 * (6 + count)
        assert f"use_checkpoint auto: {words};" in capfd.readouterr().err
        assert losses(f"tight{count}") == losses("roomy")


def test_the_losss_chunk_grows_where_memory_allows_and_a_resume_keeps_it(monkeypatch, capfd):
    flags = {"model": {"vocab_size": 70_000}, "batch_size": 16, "data": "long.txt", "train_iters": 2}
    train("roomy", **flags)
    assert "loss_chunk auto: 512 tokens; more would gain little" in capfd.readouterr().err
    set_memory(monkeypatch, 0)
    train("tight", **flags)
    assert "loss_chunk auto: 256 tokens; more would not fit" in capfd.readouterr().err
    assert losses("tight") == pytest.approx(losses("roomy"), abs=1e-5)
    assert trainer("roomy", **flags | {"train_iters": 3}).objective.loss_kernels.chunk_tokens == 512


@pytest.mark.parametrize(
    ("flags", "said", "pads"),
    [
        ({}, "off; the run is too short", False),
        (LONG, "on; the run is long enough", True),
        (LONG | {"model": {"dropout_p": 0.1}}, "on;", False),
        (LONG | {"packing": False, "max_length": 256}, "on;", False),
        (LONG | {"model": LLAMA | {"model_type": "mixtral"}}, "off; this model's shapes", False),
    ],
    ids=["short", "long", "dropout", "empty rows", "experts"],
)
def test_a_run_is_compiled_where_that_pays(flags, said, pads, capfd):
    run = trainer(**AUTO, **flags)
    assert f"compile auto: {said}" in capfd.readouterr().err
    assert bool(run.objective.collator.fixed_rows) == pads


def test_what_the_user_sets_wins(monkeypatch, capfd):
    set_rates(monkeypatch, torch=1e9, onednn=9e9)
    set_memory(monkeypatch, 0)
    run = trainer(**LONG, compile=False, use_checkpoint="none", matmul_library="torch", loss_chunk=7)
    assert " auto: " not in capfd.readouterr().err
    assert list(run.speed.choices.to_json().values()) == [0, False, 7, "torch", False]
    assert run.objective.loss_kernels.chunk_tokens == 7


def test_the_library_goes_by_one_timing_that_all_runs_share(monkeypatch):
    def uses_onednn(run):
        return getattr(trainer(run).model.hf_model.model.layers[0].mlp.up_proj, "library", None) == "onednn"

    set_rates(monkeypatch, torch=1e9, onednn=2e9)
    assert uses_onednn("first")
    set_rates(monkeypatch, torch=2e9, onednn=1e9)
    shutil.rmtree("data")
    assert uses_onednn("second")
    [kept] = Path("user-cache/fmlaunch/machines").iterdir()
    kept.write_text("{")
    assert not uses_onednn("third")
    assert json.loads(kept.read_text())["flops_per_s"]["torch"] == 2e9


@pytest.mark.skipif(not native.suits_processor(), reason="needs AVX2")
def test_our_own_product_is_timed_only_for_a_run_that_compiles(monkeypatch, capfd):
    set_rates(monkeypatch, torch=1e9, onednn=2e9, native=3e9)
    assert trainer("short", **AUTO).speed.choices.matmul_library == "onednn"
    assert trainer("long", **AUTO, **LONG).speed.choices.matmul_library == "native"
    assert "usual library as 1: onednn 2.00, native 3.00" in capfd.readouterr().err
    assert trainer("short-again", **AUTO).speed.choices.matmul_library == "onednn"
    monkeypatch.setattr(native, "_library", Mock(side_effect=RuntimeError("no compiler")))
    assert trainer("elsewhere", **AUTO, **LONG).speed.choices.matmul_library == "onednn"


def test_without_a_cache_of_the_users_the_timing_is_kept_in_the_work_folder():
    write("user-cache", "a file")
    first = timing.machine_timing(torch.device("cpu"), "cache")
    assert min(first.flops_per_s.values()) > 0
    assert timing.machine_timing(torch.device("cpu"), "cache") == first


def test_a_resume_inherits_the_choices_unless_its_batch_is_another(monkeypatch, capfd):
    set_rates(monkeypatch, torch=1e9, onednn=2e9)
    unbroken = train("unbroken", **AUTO)
    stop_after(3, monkeypatch, **AUTO)
    shutil.rmtree("user-cache")
    set_rates(monkeypatch, torch=1.0, onednn=0.5)
    set_memory(monkeypatch, 0)
    assert train(**AUTO) == unbroken
    said = capfd.readouterr().err
    assert "matmul_library auto: onednn; as when the run began" in said
    assert "use_checkpoint auto: none; as when the run began" in said
    assert "Changed" not in said
    assert trainer(**AUTO, train_iters=8, batch_size=2).speed.choices.recomputed_blocks == 2


def test_one_attempt_without_a_compiler_does_not_slow_the_later_ones(monkeypatch, capfd):
    def no_compiler(_forward, any_length):
        return Mock(side_effect=RuntimeError("no compiler"))

    with monkeypatch.context() as patch:
        patch.setattr(compiling, "compiled", no_compiler)
        stop_after(2, monkeypatch, **AUTO, **LONG)
    assert "the compiled block fails here" in capfd.readouterr().err
    assert trainer(**AUTO, **LONG).speed.choices.compile


def out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.slow
def test_a_step_that_runs_out_of_memory_goes_again_with_more_recomputed(capfd):
    flags = AUTO | {"model": {"num_layers": 4}}
    run = trainer(**flags)
    spoil(run, {3, 4}, out_of_memory)
    run.train()
    said = capfd.readouterr().err
    assert "goes again with use_checkpoint selective, 2 of 4 blocks" in said
    assert "goes again with use_checkpoint full" in said
    assert losses() == train("unbroken", **flags)
    assert trainer(**flags, train_iters=9).speed.choices.recomputed_blocks == 4


def _run_out_of_memory(args):
    run = build_trainer(parse_trainer_args(args))
    spoil(run, {1}, out_of_memory)
    chosen = run.speed.choices
    try:
        run.train()
    except LaunchError as error:
        return chosen.recomputed_blocks, chosen.keeps_weights, error.retryable
    except torch.OutOfMemoryError:
        return chosen.recomputed_blocks, chosen.keeps_weights, False


@pytest.mark.slow
@on_ranks
def test_several_ranks_that_run_out_of_memory_ask_for_restarts_until_nothing_is_left():
    args = entry_args(**AUTO, n_gpus=2)
    attempts = [call_on_ranks(2, _run_out_of_memory, args)[1] for _ in range(4)]
    assert attempts == [(0, True, True), (1, True, True), (2, True, True), (2, False, False)]


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_stored_choices_and_timing_is_read(version):
    folder = ROOT / f"tests/fixtures/format-{version}"
    assert SpeedRecord.read(folder / "speed.json").choices.recomputed_blocks == 1
    assert timing.MachineTiming.read(folder / "machine-timing.json").quickest_library == "onednn"


def test_a_run_that_was_saved_with_no_choices_keeps_its_settings(monkeypatch):
    stop_after(3, monkeypatch, **LONG, use_checkpoint=1, compile=0)
    (paths().logs / "speed.json").unlink()
    choices = trainer(**LONG, **AUTO).speed.choices
    assert (choices.recomputed_blocks, choices.compile) == (2, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"matmul_library": "onednn", "precision": "bf16"}, "for fp32 on a CPU"),
        ({"matmul_library": "native", "precision": "bf16"}, "native is for fp32 on a CPU"),
        ({"float8": True, "precision": "fp16"}, "does not go with fp16"),
        ({"float8": True, "model": {"dim_model": 24, "dim_ff": 40}}, "multiples of 16"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(flags, words):
    with pytest.raises(InputError, match=words):
        trainer(**flags)


def test_float8_is_refused_before_the_launch_on_a_card_that_lacks_it(gpus, dry):
    flags = ["--config=tiny", "--float8", "--n_gpus=1"]
    assert "8.0 has no float8 arithmetic" in json.dumps(dry(*flags))
    gpus(capability=90)
    assert "no float8" not in json.dumps(dry(*flags))


def _compiles(args):
    return build_trainer(parse_trainer_args(args)).speed.choices.compile


@pytest.mark.slow
@on_ranks
def test_split_layers_with_dropout_are_not_compiled_by_auto():
    args = entry_args(**AUTO, **LONG, model={"dropout_p": 0.1}, n_gpus=2, tp_size=2)
    assert call_on_ranks(2, _compiles, args) == [False, False]
    assert SpeedRecord.read(paths().logs / "speed.json").choices.compile  # It was long enough.
