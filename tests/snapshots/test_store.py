import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from launcher.api.planning import unchecked_plan
from launcher.api.snapshots import with_snapshot
from launcher.config.layers import resolve
from launcher.runs.paths import RunPaths
from launcher.runs.record import read_record
from launcher.snapshots import sources, store
from launcher.supervisor.frozen_code import snapshot_variables, with_checked_snapshot
from tests.support.files import write
from tests.support.labs import MADE_IN, enter_lab
from tests.support.scripts import lives, logs, script

GIT = "git -c user.name=a -c user.email=a@b -c protocol.file.allow=always"


def shell(line):
    return subprocess.check_output(line.replace("git ", f"{GIT} "), shell=True, text=True, stderr=subprocess.STDOUT)


def snapshot(**flags):
    return with_snapshot(unchecked_plan(resolve({"pass_settings": False, **flags}))).code


def files_in(code):
    with zipfile.ZipFile(f"data/snapshots/{code.digest}.zip") as archive:
        return {os.path.relpath(f"/{name}"): archive.read(name).decode() for name in archive.namelist()}


def test_a_repository_is_frozen_as_it_stands(monkeypatch):
    write("library/lib.py", "committed")
    shell("cd library && git init -q && git add . && git commit -qm x")
    os.mkdir("repo")
    monkeypatch.chdir("repo")
    for name in ("bin/train.py", "changed.py", "deleted.py", "data/loader.py", "notes.txt"):
        write(name, "committed")
    write(".gitignore", "secret.py\n")
    shell("git init -q && git submodule add -q ../library sub && git add . && git commit -qm x")
    shell("git clone -q ../library clone")
    os.unlink("deleted.py")
    for name in ("changed.py", "é new.py", "sub/lib.py", "sub/new.py", "secret.py"):
        write(name, "edited")
    for name in ("venv/lib/site-packages/x.py", "data/checkpoints/a/modeling.py"):
        write(name, "no source")
    code = snapshot(entry="bin/train.py")
    assert files_in(code) == dict.fromkeys(
        ["bin/train.py", "data/loader.py", "clone/lib.py"], "committed"
    ) | dict.fromkeys(["changed.py", "é new.py", "sub/lib.py", "sub/new.py"], "edited")
    assert code.commit == shell("git rev-parse HEAD").strip()
    diff = Path("data/snapshots", code.diff).read_text()
    assert all(f"a/{name}" in diff for name in ("changed.py", "deleted.py", "sub/lib.py"))


def test_outside_git_it_is_what_lies_beside_the_script():
    for name in (
        "code/train.py",
        "code/kit/a.py",
        "linked/a.py",
        "other.py",
        "code/.cache/a.py",
        "code/env/a.py",
    ):
        write(name, "x")
    write("code/env/pyvenv.cfg", "")
    os.symlink("../linked", "code/link")
    assert files_in(snapshot(entry="code/train.py")).keys() == {"code/train.py", "code/kit/a.py", "linked/a.py"}


@pytest.mark.parametrize(("module", "limit"), [(sources, "MOST_NAMES"), (store, "MOST_BYTES")])
def test_past_a_limit_the_launch_says_so_and_goes_on(fm, quick_starts, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 0)
    outcome = fm(*script(""))
    assert (outcome.status, "There is no snapshot" in outcome.err, lives()) == (0, True, 1)


def test_a_snapshot_that_is_cut_short_is_written_again_and_a_whole_one_is_not():
    write("train.py", "x")
    archive = Path("data/snapshots", f"{snapshot(entry='train.py').digest}.zip")
    inode = archive.stat().st_ino
    assert (files_in(snapshot(entry="train.py")), archive.stat().st_ino) == ({"train.py": "x"}, inode)
    os.truncate(archive, 20)
    assert files_in(snapshot(entry="train.py")) == {"train.py": "x"}


def test_a_job_does_not_start_from_a_damaged_snapshot(fm, quick_starts):
    assert fm("sweep", *script(""), "--hang_timeout=1,2").status == 0
    (archive,) = Path("data/snapshots").glob("*.zip")  # The sweep's runs share it.
    archive.write_bytes(archive.read_bytes().replace(b"import json", b"import jsom"))
    (job,) = (logs("run-hang_timeout_1") / "jobs").glob("*.json")
    outcome = fm("detached", job)
    assert (outcome.status, "is damaged or gone" in outcome.err, lives(run="run-hang_timeout_1")) == (1, True, 1)


EDITS_AND_DIES = """\
import os, pathlib, kit
with open("seen", "a") as file:
    print(kit.WORD, file=file)
if len(open("seen").readlines()) == 1:
    pathlib.Path(kit.__file__).write_text("WORD = 'second'")
    os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "seen", "changed"), [([], "first first second", 2), (["--snapshot=False"], "first second second", 1)]
)
def test_a_restart_keeps_an_editable_install_as_it_was_and_a_resume_takes_it_anew(
    fm, monkeypatch, flags, seen, changed
):
    """The ranks have an environment of their own, whose torchrun is first on the PATH."""
    write("checkout/src/kit/__init__.py", "WORD = 'first'")
    write("checkout/src/kit/train.py", EDITS_AND_DIES)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = Path("env").absolute().glob("lib/*/site-packages")
    ours = [folder for folder in sys.path if folder.endswith("site-packages")]
    write(site / "kit.pth", "\n".join([os.path.abspath("checkout/src"), *ours]))
    origin = {"url": Path("checkout").absolute().as_uri(), "dir_info": {"editable": True}}
    write(site / "kit-1.0.dist-info/direct_url.json", origin)
    write("env/bin/torchrun", f"#!{os.getcwd()}/env/bin/python\nfrom torch.distributed.run import main\nmain()").chmod(
        0o755
    )
    monkeypatch.setenv("PATH", os.path.abspath("env/bin"), prepend=os.pathsep)
    os.mkdir("work")
    monkeypatch.chdir("work")

    outcome = fm("--module=kit.train", "--pass_settings=0", "--model_unique=run", "--max_restarts=1", *flags)
    assert outcome.status == 0, outcome.err
    (site / "kit-1.0.dist-info").rename(site / "kit-1.1.dist-info")
    assert fm("resume", "run").status == 0
    assert Path("seen").read_text().split() == seen.split()
    changes = [[], [], []]
    changes[changed].append("code: checkout/src/kit/__init__.py")
    changes[2].append("packages: kit 1.0 -> 1.1")
    assert [attempt["changes"] for attempt in fm("status", "run", "--json").json["attempts"]] == changes
    assert f"Changed before attempt 3: {'; '.join(changes[2])}" in fm("status", "run").out


def test_a_requeue_of_the_users_own_batch_script_keeps_the_snapshot(fm, quick_starts, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "localhost"}.items():
        monkeypatch.setenv(name, value)
    digests = []
    for restarts in "010":
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        assert fm(*script(f"# {len(digests)}")).status == 0
        digests.append(json.loads((logs() / "run.json").read_text())["code"]["digest"])
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("name", ["kit/train.py", "train.py", "kit train", "-m"])
def test_what_is_no_modules_name_is_refused(fm, name):
    outcome = fm(f"--module={name}", "--dry-run")
    assert (outcome.status, "is no module's name" in outcome.err) == (2, True)


def test_module_and_entry_are_rivals(fm, dry):
    write("train_configs/own.json", {"launch": {"entry": "a.py"}})
    command = dry("--config=own", "--module=kit.train")["command"]
    assert command[command.index("--") - 1 :][:3] == ["--module", "--", "kit.train"]
    assert "clash" in fm("--module=a", "--entry=a.py", "--dry-run").err


def test_version_1_of_a_snapshot_a_hold_and_reported_metrics_is_still_used(fm, monkeypatch):
    enter_lab("format-1/own")
    write("bin/squeue", "#!/bin/sh\necho '43|PENDING|JobHeldUser'").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    first, second = (fm("status", name, "--json").json for name in ("first", "second"))
    assert (first["metrics"], first["attempts"][1]["changes"]) == ({"score": 0.75}, ["code: train.py"])
    assert second["detail"].startswith("held until first is resumed")
    code = read_record(RunPaths("data", "second")).code
    plan = with_checked_snapshot(unchecked_plan(resolve({"entry": "train.py"}), code=code))
    env = os.environ | snapshot_variables(plan)
    assert subprocess.check_output([sys.executable, f"{MADE_IN}/train.py"], env=env) == b"as submitted\n"
