"""A run that was begun before the corrections to chats goes on, and a new one never gets its tokens."""

import bz2
import shutil

import pyarrow
import pytest

from launcher.data.cache import keys
from launcher.errors import InputError
from launcher.runs.checkpoints import find_checkpoint
from tests.support.data import documents
from tests.support.files import read_lines, write, write_lines
from tests.support.labs import as_where_it_was_made, cache_files, enter_lab, expected_losses
from tests.support.training import losses, paths, train, trainer

FLAGS = {"model_config": "model.json", "data": "chats", "batch_size": 2, "lr": 0.05, "warmup_iters": 0}
FLAGS |= {"lr_scheduler": "constant", "train_iters": 4}
CHATS = "chats/a.jsonl"


@pytest.fixture
def begun(monkeypatch):
    enter_lab("format-1/chats")
    as_where_it_was_made(monkeypatch, "chats/a.jsonl", "chats/b.jsonl.xz")


def test_it_goes_on_with_its_own_tokens_while_they_are_cached(begun, capfd):
    train("begun", **FLAGS | {"train_iters": 3})
    assert "goes on with the tokens that it had" in capfd.readouterr().err
    assert find_checkpoint(paths("begun").checkpoints, 3).manifest.data_rules == 1
    shutil.rmtree("data/cache/v1/rows")
    assert train("begun", **FLAGS) == pytest.approx(expected_losses("unbroken"), abs=1e-5)


def test_packed_files_that_those_rules_passed_over_do_not_change_its_data(begun):
    line = b'{"text": "packed too"}\n'  # The folder has an .xz file already.
    write("chats/c.jsonl.zst", pyarrow.compress(line, "zstd", asbytes=True))
    write("chats/d.jsonl.bz2", bz2.compress(line))
    assert train("begun", **FLAGS) == pytest.approx(expected_losses("unbroken"), abs=1e-5)
    assert documents("chats", max_length=64).count("<s>[packed too</s>]") == 2


def test_without_them_it_goes_on_from_the_same_row_of_the_corrected_ones(begun, capfd):
    shutil.rmtree("data/cache")
    run = trainer("begun", **FLAGS)
    assert (run.state.step, run.state.rows) == (2, 4)
    assert "corrected ones from the same row" in capfd.readouterr().err
    run.train()
    assert losses("begun")[2:] != pytest.approx(expected_losses("unbroken")[2:], abs=1e-5)
    assert trainer("begun", **FLAGS | {"train_iters": 5}).state.rows == 8
    assert "correction" not in capfd.readouterr().err


def test_records_that_are_now_refused_stop_it_only_once_its_tokens_are_gone(begun, monkeypatch, capfd):
    # The cache takes the edited file for the one that it has tokenised.
    identities = {name: keys._file_identity(name) for name in (CHATS, "chats/b.jsonl.xz")}
    monkeypatch.setattr(keys, "_file_identity", identities.get)
    records = [{"messages": [{"role": "system", "content": "S"}, *one["messages"]]} for one in read_lines(CHATS)]
    write_lines(CHATS, [record | {"system": "T"} for record in records])
    train("begun", **FLAGS | {"train_iters": 3})
    assert "goes on with the tokens that it had" in capfd.readouterr().err

    shutil.rmtree("data/cache")
    with pytest.raises(InputError, match="system differs"):
        trainer("begun", **FLAGS)
    write_lines(CHATS, records)
    assert trainer("begun", **FLAGS).state.rows == 6


def test_restart_data_takes_the_corrected_ones_from_their_start(begun):
    assert trainer("begun", restart_data=True, **FLAGS).state.rows == 0


def test_other_data_is_no_correction(begun):
    shutil.copytree("chats", "others")
    with pytest.raises(InputError, match="The data has changed"):
        trainer("begun", **FLAGS | {"data": "others"})


def test_changed_plain_text_is_no_correction_either():
    enter_lab("format-1/lab")
    write("notes.txt", "other notes")
    flags = {"model_config": "model.json", "dataset_config": "./mix.json", "max_length": 32, "eval_share": 0.25}
    with pytest.raises(InputError, match="The data has changed"):
        trainer("tuned", **flags)


def test_a_new_run_gets_the_corrected_tokens(begun):
    found = documents("chats", cache="data/cache", max_length=64)
    assert "<s>Human: 1?\\nAssistant:no</s>\\nHuman: !\\nAssistant:[1</s>]" in found
    assert "<s>[packed</s>]" in found


def test_what_version_2_of_the_formats_stored_is_used_as_it_is(monkeypatch, capfd):
    enter_lab("format-2/chats")
    as_where_it_was_made(monkeypatch, "chats/a.jsonl", "chats/b.jsonl.xz")
    before = cache_files()
    assert train("begun", **FLAGS) == pytest.approx(expected_losses("unbroken"), abs=1e-5)
    assert cache_files() == before
    assert "correction" not in capfd.readouterr().err
