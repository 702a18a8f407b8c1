import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import api
from launcher.launch.command import shell_line
from tests.support.files import write

any_word = st.text(
    st.characters(exclude_characters="\0", codec="utf-8") | st.sampled_from("$'\"\\`\n !{}%"), max_size=12
)


def test_which_torchrun(dry, monkeypatch):
    theirs = write("bin/torchrun", "#!/bin/sh\n").absolute()
    theirs.chmod(0o755)
    monkeypatch.setenv("PATH", str(theirs.parent))
    command = dry("--entry=x.py")["command"]
    assert command[0] == str(theirs)
    assert not any("-" in option[2:].partition("=")[0] for option in command[1 : command.index("--")])
    assert Path(dry()["command"][0]).parent == Path(sys.executable).parent
    theirs.unlink()
    assert dry("--entry=x.py")["command"][0] == dry()["command"][0]


@given(st.lists(any_word, min_size=1, max_size=5), any_word)
def test_quoting_survives_bash_and_stays_on_one_line(words, value):
    line = shell_line(["sh", "-c", 'printf "%s\\0" "$X" "$@"', "sh", *words], {"X": value})
    assert len(line.splitlines()) == 1
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == [value, *words]


@given(st.lists(any_word | st.sampled_from(["--", "--log", "--m", "${local_rank}", "$$", "--nnodes=9"]), max_size=5))
def test_torchrun_passes_every_argument_on_unchanged(words):
    from torch.distributed.elastic.utils import macros
    from torch.distributed.run import parse_args

    plan = api.dry_run(entry="a$$b.py", pass_settings=False, extra_args=words)
    parsed = parse_args(plan.command[plan.command.index("--nnodes=1") :])
    assert macros.substitute([parsed.training_script, *parsed.training_script_args], "0") == ["a$$b.py", *words]


def test_the_printed_command_works_when_pasted(fm, quick_starts):
    words = ["--log", "x", "--m", "3", "a b", "$HOME ${local_rank} $$", "", "it's\nhere", "--"]
    write("show.py", "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['FMLAUNCH_RUN_ID']]))")
    printed = fm("--entry=show.py", "--pass_settings=0", "--model_unique=my $run", "--dry-run", "--", *words).out
    assert os.listdir() == ["show.py"]
    assert json.loads(subprocess.check_output(["bash", "-c", printed])) == [words, "my $run"]


@pytest.mark.parametrize("flags", [["--config=8b"], ["--scheduler=slurm"], ["plan", "--gpu=H100"]])
def test_planning_loads_no_heavy_library(flags):
    args = flags if "plan" in flags else [*flags, "--dry-run"]
    code = f"import sys; from launcher.cli.main import invoke; assert not invoke({args}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert "launcher.launch.plan" in loaded
    assert not {"torch", "transformers", "numpy", "rich"} & set(loaded)
