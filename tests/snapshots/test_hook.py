"""Python under a snapshot, against Python on an untouched copy of the same files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.api.planning import unchecked_plan
from launcher.api.snapshots import with_snapshot
from launcher.config.layers import resolve
from launcher.supervisor.frozen_code import snapshot_variables
from tests.support.files import write

PROGRAM = """\
import importlib.util, inspect, multiprocessing, os, pkgutil, subprocess, sys
from pathlib import Path
import kit, kit.plugins, space.part, helper

def word(_):
    return helper.WORD, "in main"

if __name__ == "__main__":
    print(__file__, sys.argv, sys.path[0], __spec__ and __spec__.name, __package__, kit.__file__, kit.__path__)
    print(helper.WORD, kit.WORD, space.part.WORD, inspect.getsource(word), inspect.getsource(helper))
    print([one.name for one in pkgutil.iter_modules(kit.plugins.__path__)])
    spec = importlib.util.spec_from_file_location("by_path", Path(__file__).with_name("helper.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    print(module.WORD, subprocess.check_output([sys.executable, Path(__file__).with_name("tool.py")]))
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(word, [0]))
    import colorsys
    print(colorsys.ONE_THIRD, "sitecustomize" in str(sys.path))
    helper.fail()
"""
FILES = {
    "train.py": PROGRAM,
    "tool.py": "print('tool')",
    "helper.py": "# coding: latin-1\nWORD = 'caf\xe9'\ndef fail():\n    raise KeyError(WORD)\n".encode("latin-1"),
    "kit/__init__.py": "from .inner import WORD",
    "kit/inner.py": "\ufeffWORD = 'kit'\r\n",
    "kit/plugins/__init__.py": "",
    "kit/plugins/one.py": "",
    "space/part.py": "WORD = 'part'",
}


def frozen(**flags):
    plan = with_snapshot(unchecked_plan(resolve({"pass_settings": False, "work_dir": "../data", **flags})))
    return os.environ | snapshot_variables(plan)


def python(*args, env=None):
    done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True, timeout=60)
    return done.stdout, done.stderr


@pytest.fixture(autouse=True)
def checkout(empty_folder, monkeypatch):
    os.mkdir("a checkout")
    monkeypatch.chdir("a checkout")


def edit_all():
    for name in FILES:
        write(name, "raise SystemExit('live')")
    write("colorsys.py", "raise SystemExit('a new module hides an old one')")
    write("kit/plugins/two.py", "")


def delete_all():
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("change", [edit_all, delete_all])
@pytest.mark.parametrize(
    ("flags", "words"), [({"entry": "train.py"}, ["train.py"]), ({"module": "train"}, ["-m", "train"])]
)
def test_a_program_does_all_that_it_did_however_its_files_change(change, flags, words):
    for name, content in FILES.items():
        write(name, content)
    out, err = python(*words, "x")
    assert err.endswith("KeyError: 'café'\n"), err
    env = frozen(**flags)
    change()
    frozen_out, frozen_err = python(*words, "x", env=env)
    assert frozen_out == out, frozen_err
    assert frozen_err.splitlines() == [line for line in err.splitlines() if "frozen runpy" not in line]


def test_relative_paths_reach_the_live_files_and_a_module_that_the_job_writes_is_imported():
    program = "from pathlib import Path\nhere = Path(__file__).parent\n"
    program += (
        "(here / 'made.py').write_text('WORD = %r' % ((here / 'a.txt').read_text() + Path('b.txt').read_text()))\n"
    )
    write("src/train.py", program + "import importlib; importlib.invalidate_caches(); import made; print(made.WORD)")
    env = frozen(entry="src/train.py")
    write("src/a.txt", "li")
    write("b.txt", "ve")
    out, err = python("src/train.py", env=env)
    assert (out, "made.py is newer than the run's snapshot" in err) == ("live\n", True)


def test_the_environments_own_sitecustomize_still_runs_and_its_path_is_frozen_too(monkeypatch):
    write("../lib/sitecustomize.py", "print('site')")
    write("../lib/shared.py", "print('old')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("../lib"))
    write("train.py", "import shared")
    env = frozen(entry="train.py")
    write("../lib/shared.py", "print('new')")
    assert python("train.py", env=env) == ("site\nold\n", "")


def test_without_its_snapshot_python_does_not_run_the_live_code():
    write("train.py", "print('ran')")
    env = frozen(entry="train.py")
    shutil.rmtree("../data")
    out, err = python("train.py", env=env)
    assert (out, "snapshot cannot be read" in err) == ("", True)


def test_a_frozen_module_that_the_job_writes_anew_is_live_in_that_attempt(tmp_path):
    write("made.py", "WORD = 'from the last launch'")
    write("tool.py", "print('frozen')")
    write("train.py", "open('made.py', 'w').write('WORD = 2')\nimport made; print(made.WORD)")
    env = frozen(entry="train.py") | {"FMLAUNCH_CONTROL_DIR": str(tmp_path)}
    out, err = python("train.py", env=env)
    assert (out, "made.py was written by the job itself" in err) == ("2\n", True)
    write("tool.py", "print('live')")
    assert python("-m", "cProfile", "tool.py", env=env)[0].startswith("frozen")
