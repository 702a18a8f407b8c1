"""Every example of the manual runs as written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from launcher.runs.checkpoints import list_checkpoints
from tests.support import reference
from tests.support.files import ROOT, fm9g_vocab, pairs, sentences, write, write_lines
from tests.support.manual import blocks, recipe, write_base_model
from tests.support.processes import wait_for
from tests.support.training import MODEL, evaluations, losses, paths
from tests.support.trying import exchange

pytestmark = pytest.mark.usefixtures("quick_starts")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def start(block, language="bash", stderr=None):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    program = ["bash", "-ec"] if language == "bash" else [sys.executable, "-c"]
    return subprocess.Popen([*program, block], env=env, stdout=subprocess.PIPE, stderr=stderr, text=True)


def run(block, language="bash", stderr=None):
    process = start(block, language, stderr)
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    return output


def lines_that_did_not_come(shown, printed):
    """Figures depend on the machine, so they count as alike. `...` stands for anything."""

    def without_figures(line):
        line = re.sub(r"\d+m \d+s", "0s", line)
        return " ".join(re.sub(r"\d([\d,]|\.\d|e[+-]\d)*", "0", line).split())

    printed = [without_figures(line) for line in printed.splitlines()]
    missing = []
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, without_figures(line).split("...")))
        if re.search("[a-zA-Z]", line) and not any(re.fullmatch(pattern, one) for one in printed):
            missing.append(line)
    return missing


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem not in ("README", "recipes")],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_examples_run_and_print_what_the_page_shows(page):
    for language, block, shown in blocks(page):
        printed = run(block, language, stderr=subprocess.STDOUT)
        assert "Traceback" not in printed
        assert not lines_that_did_not_come(shown, printed), printed


def test_the_readmes_commands_are_among_those_that_the_other_pages_run():
    others = "".join(block for page in PAGES[1:] for _, block, _ in blocks(page)).splitlines()
    commands = [line.partition("#")[0].strip() for _, block, _ in blocks(PAGES[0]) for line in block.splitlines()]
    assert commands
    assert set(commands) <= set(others)


def test_the_files_that_the_pages_for_developers_name_exist():
    files = {str(path) for path in ROOT.glob("[lt]*/**/*") if path.is_file()}
    for name in ("architecture.md", "extending.md"):
        named = re.findall(r"`([\w/]+\.(?:py|sh\.j2))`", (ROOT / "docs" / name).read_text())
        assert named
        assert [one for one in named if "NAME" not in one and not any(file.endswith(f"/{one}") for file in files)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]


@pytest.fixture
def base_model():
    write_base_model()
    write("corpus.txt", "\n".join(sentences(300)))


@pytest.mark.slow
def test_continued_pretraining(base_model):
    run(recipe("continued"))
    curve = losses("continued")
    assert curve[-1] < curve[0]
    assert [one.step for one in list_checkpoints(paths("continued").checkpoints)] == [
        len(curve),
        (len(curve) - 1) // 10 * 10,
    ]
    run(recipe("continued"))
    assert losses("continued") == curve


@pytest.mark.slow
def test_source_to_target(base_model):
    for split, count in (("train", 200), ("validation", 20)):
        write(
            f"pairs/{split}.csv",
            "source,target\n" + "".join(f"{one['input']},{one['output']}\n" for one in pairs(count)),
        )
    scores = dict(line.split() for line in run(recipe("noam")).splitlines()[-5:])
    assert float(scores["loss"]) == pytest.approx(*evaluations("pairs").values(), abs=1e-3)
    assert {"ROUGE-L", "BLEU"} <= scores.keys()
    assert losses("pairs", "lr")[0] == pytest.approx(3e-4 / 1000)


def row_of(output, name):
    (row,) = (line.split()[1:] for line in output.splitlines() if line.startswith(f"{name} "))
    return map(float, row)


@pytest.mark.slow
def test_lora_on_chats(base_model):
    write_lines("chats.jsonl", [{"messages": exchange(one["input"], one["output"])} for one in pairs(100)])
    tuned, base = row_of(run(recipe("lora_r")), "loss")
    assert tuned < base
    assert Path("adapter/adapter_model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.hub
def test_t5_learns_a_small_task(hub_model):
    hub_model("google-t5/t5-small")
    shutil.copy(ROOT / "docs/examples/dates.py", ".")
    ((block, shown),) = (one[1:] for one in blocks(ROOT / "docs/recipes.md") if "dates.py" in one[1])
    output = run(block)
    assert not lines_that_did_not_come(shown, output), output
    tuned, base = row_of(output, "BLEU")
    assert (tuned > 80, base < 10) == (True, True)
    assert output.splitlines()[-1] == shown.splitlines()[-1]


@pytest.mark.slow
def test_an_fm9g_folder():
    model = MODEL | {"vocab_size": 261, "half": True, "model_type": "fm9g", "ffn_gated": True}
    write("model_configs/old.json", model)
    write("train_configs/old.json", {"pretrain": {"train_iters": 503, "max_length": 64, "n_gpus": 1, "lr": 1e-3}})
    write("tokenizer/vocab.txt", fm9g_vocab("<用户>", "<AI>"))
    write("indexed/index", "".join(f"{n}\n" for n in [len(write_lines("indexed/data.jsonl", pairs(1)).read_bytes())]))
    write(
        "dataset_configs/wrap.py",
        "def transform(data, num_sample, r):\n    return data | {'input': f\"<用户>{data['input']}<AI>\"}",
    )
    entry = {
        "dataset_name": "d",
        "task_name": "t",
        "abs_weight": 0.2,
        "path": "indexed",
        "transforms": "./wrap.py",
        "nlines": 1,
    }
    write("dataset_configs/fm9g_sft.json", [entry])
    old = write("data/checkpoints/8b_0702/500/fm9g_live_checkpoint-500.pt", "")
    torch.save(reference.random_weights(model), old)
    output = run(recipe("8b_0702"))
    assert "<s><用户>0 " in output
    assert losses("8b_0702", "step") == [501, 502, 503]
    exported = torch.load(Path(output.splitlines()[-1], "fm9g_live_checkpoint-503.pt"))
    assert exported.keys() == torch.load(old).keys()


@pytest.mark.slow
def test_a_trainer_script_stops_with_a_save_and_goes_on(base_model, fm):
    shutil.copy(ROOT / "docs/examples/trainer_script.py", ".")
    process = start(recipe("trainer_script").replace("--steps 200", "--steps 100000"))
    wait_for(paths("own").progress.exists)
    assert fm("stop", "own").status == 0
    assert process.wait(60) == 75
    step = fm("status", "own", "--json").json["step"]
    assert (paths("own").checkpoints / f"checkpoint-{step}" / "optimizer.pt").is_file()
    run(recipe("trainer_script").replace("--steps 200", f"--steps {step + 5}"))
    assert fm("status", "own", "--json").json["state"] == "finished"
    assert (paths("own").checkpoints / f"checkpoint-{step + 5}").is_dir()
