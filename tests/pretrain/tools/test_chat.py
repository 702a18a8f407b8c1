import json
import os
import pty
import select
import subprocess
from pathlib import Path

import pytest
import torch

from launcher.data.tokenizers.base import ByteTokenizer
from launcher.pretrain.tools import chat
from launcher.pretrain.tools.generate import TextStream
from launcher.pretrain.tools.saved_model import SavedModel
from tests.support.processes import FMLAUNCH
from tests.support.tiny_models import tiny_model
from tests.support.trying import TEMPLATE, Plain, exchange, model_folder

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def says(monkeypatch):
    """Makes the model write these texts in turn. Gives the list of its prompts' ids."""

    def script(*texts):
        prompts, answers = [], iter(texts)

        def new_tokens(saved, batch, limit, _temperature, _top_p, stream):
            prompts.extend(batch)
            ids = [*map(int, saved.tokenizer.encode([next(answers)])[0]), saved.tokenizer.eos][:limit]
            for part in (batch[0], *([id] for id in ids)):
                stream.put(torch.tensor(part))
            stream.end()
            return [ids]

        monkeypatch.setattr(chat, "new_tokens", new_tokens)
        return prompts

    return script


def test_answers_are_those_of_transformers(fm):
    folder = model_folder("base", template=TEMPLATE)
    # A new model writes any bytes, and only some of those are text.
    settings = {"suppress_tokens": [id for id in range(259) if not ord("a") <= id - 3 <= ord("z")], "num_beams": 2}
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    plain = Plain(folder)
    first = plain.answer(exchange("one"), 8, num_beams=1)
    second = plain.answer(exchange("one", first, "two"), 8, num_beams=1)
    outcome = fm("chat", folder, "--temperature=0", "--max_new_tokens=8", typed=b"one\ntwo")
    assert (outcome.status, outcome.out) == (0, f"{first}\n{second}\n")
    assert "cut off at --max_new_tokens 8" in outcome.err


def test_the_history_is_rendered_by_the_template_and_can_be_cleared(fm, says):
    plain = Plain(model_folder("base", template=TEMPLATE))
    prompts = says(" A.", " \x1b[2JB.", " C.")
    outcome = fm("chat", "base", "--system=Be brief.", typed=b"one\r\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    histories = [exchange("one"), exchange("one", "A.", "two"), exchange("three")]
    assert prompts == [plain.ids([SYSTEM, *history]) for history in histories]
    assert outcome.out == "A.\n\\x1b[2JB.\nC.\n"

    says(" \x1bA\nB", " too long")
    answers = fm("chat", "base", "--json", "--max_new_tokens=6", typed=b"one\ntwo\n").out.splitlines()
    assert list(map(json.loads, answers)) == [
        {"text": "\x1bA\nB", "finished": True},
        {"text": "too l", "finished": False},
    ]


def test_the_oldest_turns_go_when_the_positions_run_out(fm, says):
    plain = Plain(model_folder("base", "gpt2", template=TEMPLATE, n_positions=64))
    prompts = says(" A.", " B.", " C.")
    outcome = fm("chat", "base", typed=b"first of all\nsecond\nthird\n" + b"x" * 64)
    assert prompts[1:] == [
        plain.ids(exchange("first of all", "A.", "second")),
        plain.ids(exchange("second", "B.", "third")),
    ]
    assert "outgrown the model's 64 positions, so its first 2 of 4 messages" in outcome.err
    assert (outcome.status, "with no history, but the model has 64" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("template", "typed", "words"),
    [
        (TEMPLATE.replace("in messages", "in messages if message.role != 'system'"), b"", "no place for a system"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('No, sir') }}{% endif %}" + TEMPLATE, b"", "No, sir"),
        (TEMPLATE, b"caf\xe9\n", "UTF-8"),
    ],
)
def test_what_the_model_would_not_get_is_refused(fm, template, typed, words):
    outcome = fm("chat", model_folder("base", template=template), "--system=Be brief.", typed=typed)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err


def test_a_stream_passes_on_each_character_once_it_is_whole():
    tokenizer, written = ByteTokenizer(), []
    stream = TextStream(
        SavedModel(tiny_model("llama"), tokenizer, None, [tokenizer.eos]), [tokenizer.bos], written.append
    )
    for id in [tokenizer.bos, *map(int, tokenizer.encode(["a数b"])[0]), tokenizer.eos]:
        stream.put(torch.tensor([id]))
    assert written == ["a", "数", "b"]


@pytest.mark.slow
def test_in_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_the_chat():
    folder = model_folder("base", max_position_embeddings=100_000)
    Path(folder, "generation_config.json").write_text(
        json.dumps({"suppress_tokens": [id for id in range(259) if id != 3 + ord("z")]})
    )
    ours, theirs = pty.openpty()
    # Tests that a script starts in the background inherit an ignored SIGINT.
    command = [
        "env",
        "--default-signal=INT",
        "setsid",
        "--ctty",
        "--wait",
        *FMLAUNCH,
        "chat",
        folder,
        "--max_new_tokens=90000",
    ]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    screen = b""
    try:
        for awaited, keys in [(b"\n> ", b"one\n"), (b"zzz", b"\x03"), (b"Stopped", b""), (b"\n> ", b"\x04")]:
            while awaited not in screen.replace(b"\x1b[?2004h", b""):
                assert select.select([ours], [], [], 120)[0], screen
                screen += os.read(ours, 4096)
            assert b"Traceback" not in screen
            screen = screen.replace(b"\x1b[?2004h", b"").partition(awaited)[2]
            os.write(ours, keys)
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
