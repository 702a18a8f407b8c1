import numpy as np

from launcher.data.report import losses_in_brief, marked_text
from launcher.data.sampling.mixture import Batch
from launcher.data.tokenizers.encode import NO_LOSS
from tests.support.data import BYTES, prepared
from tests.support.files import write, write_lines


def test_prepare_reports_on_each_source(fm):
    write_lines("a.jsonl", [{"input": "q", "output": "a"}, {"output": ""}, {"input": "r", "output": "b" * 99}, 5])
    flags = ["prepare", "--config=tiny", "--data=a.jsonl", "--max_length=16", "--max_bad_records=1", "--packing=0"]
    report = fm(*flags, "--train_iters=1", "--json").json
    assert {key: report["sources"][0][key] for key in ("records", "tokens", "share", "epochs", "broken", "notes")} == {
        "records": 2,
        "tokens": 19,
        "share": 1,
        "epochs": 8,
        "broken": 1,
        "notes": {"cut to one row": 1, "dropped: no text to learn": 1},
    }
    assert list(report) == ["rows", "updates", "sources", "evaluation", "first_row", "notes"]
    shown = fm(*flags).out
    assert "a.jsonl:4: 5 is not an object" in shown
    assert "<s>q⟦a</s>⟧" in shown or "<s>r⟦bbb" in shown


def test_escape_codes_in_a_sources_name_stay_text(fm):
    mix = write("mix.json", [{"path": str(write("a.txt", "Some text.")), "task_name": "a\x1b[2Jb"}])
    outcome = fm("prepare", "--config=tiny", f"--dataset_config={mix}")
    assert ("[2Jb" in outcome.out, "\x1b" in outcome.out + outcome.err) == (True, False)


def test_marked_text_brackets_the_targets_and_gives_each_document_one_line():
    def document(*stretches):
        ids = [byte + 3 + (0 if is_target else int(NO_LOSS)) for text, is_target in stretches for byte in text]
        return np.array(ids, np.uint32)

    answered = document((b"q\n", False), (b"a\t", True), (b"r", False), (b"b", True))
    cut_in_a_prompt = document((b"q", False), (b"a", True), (b"rs", False))
    assert marked_text(Batch.of([(0, [answered, cut_in_a_prompt])]), BYTES) == "q\\n⟦a\\t⟧r⟦b⟧\nq⟦a⟧r"


def test_the_start_of_a_run_names_what_is_lost_and_not_what_is_only_split():
    write_lines("a.jsonl", [{"text": "a" * 99}, {"input": "q", "output": "a" * 99}, {"text": ""}, 5])
    assert losses_in_brief(prepared("a.jsonl", max_length=16, max_bad_records=1)) == [
        "a: 1 cut to one row; 1 dropped: no text to learn; 1 broken and skipped."
    ]
    assert losses_in_brief(prepared(write("b.txt", "a" * 99), max_length=16)) == []
