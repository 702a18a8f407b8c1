"""PBS's and LSF's commands, as OpenPBS's source and LSF's manual have them, for two hosts that are both this machine.

    python queue_program.py FOLDER COMMAND ARGUMENT...

A job is a JSON file in FOLDER. Its processes are known by a variable that names that file.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

HOSTS = ["127.0.0.11", "127.0.0.12"]
MARK = "STAND_IN_JOB"
# Both wait 10 seconds between two signals, and LSF 10 minutes after the one at the time limit.
SIGNAL_GAP_S, AFTER_LIMIT_S = 10, 20
folder = Path(sys.argv[1]) if __name__ == "__main__" else None


def load(number):
    path = folder / f"{number.partition('.')[0]}.json"
    return json.loads(path.read_text()) if path.exists() else None


def store(job, **changes):
    job.update(changes)
    (folder / f".{os.getpid()}").write_text(json.dumps(job))
    (folder / f".{os.getpid()}").rename(folder / f"{job['number']}.json")


def fail(message, status):
    print(message, file=sys.stderr)
    return status


def processes(job):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == job["env"][MARK]:
                yield process


def send(job, number, sessions=None):
    for process in processes(job):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if sessions is None or os.getsid(process.pid) in sessions:
                process.send_signal(number)


def options_of(prefix, script, args):
    """Both stop reading directives at the first command."""
    head = re.match(r"(?:(?:#.*)?\n)*", script)[0]
    return [word for line in re.findall(rf"(?m)^#{prefix} (.*)", head) for word in shlex.split(line)] + args


def value_of(flag, options):
    return options[options.index(flag) + 1] if flag in options else None


def submit(kind, script, env, limit, warning, held):
    number = 1
    while True:
        with contextlib.suppress(FileExistsError), (folder / f"{number}.sh").open("x") as file:
            file.write(script)
            break
        number += 1
    default = folder / "default-limit"
    limit = limit or (int(default.read_text()) if default.exists() else None)
    job = {"number": number, "kind": kind, "limit": limit, "warning": warning, "state": "held"}
    store(job, env={name: value.replace("@JOB@", str(number)) for name, value in env.items()})
    store(job, env=job["env"] | {MARK: f"{folder}/{number}"})
    if not held:
        release(str(number))
    return number


def release(number):
    job = load(number)
    if job and job["state"] == "held":
        store(job, state="running")
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen([sys.executable, __file__, folder, "run", number], env={}, start_new_session=True, **quiet)


def run(number):
    job, began = load(number), time.monotonic()
    is_pbs, script = job["kind"] == "pbs", folder / f"{job['number']}.sh"
    with (folder / f"{job['number']}.out").open("ab") as output:
        shell = subprocess.Popen(
            ["/bin/bash", "-l", script] if is_pbs else ["/bin/bash", script],
            env=job["env"],
            cwd=job["env"]["HOME"],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    due = []
    if job["limit"] and is_pbs:
        due = [(job["limit"], signal.SIGTERM), (job["limit"] + SIGNAL_GAP_S, signal.SIGKILL)]
    elif job["limit"]:
        due = [(job["limit"], signal.SIGUSR2), (job["limit"] + AFTER_LIMIT_S, signal.SIGKILL)]
        if job["warning"]:
            ahead, name = job["warning"]
            due.append((job["limit"] - ahead, signal.Signals[f"SIG{name}"]))
    is_cancelled = False
    while shell.poll() is None:
        now = time.monotonic() - began
        if not is_cancelled and (folder / f"{job['number']}.cancel").exists():
            is_cancelled = True
            signals = [signal.SIGTERM, signal.SIGKILL] if is_pbs else [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
            due += [(now + index * SIGNAL_GAP_S, one) for index, one in enumerate(signals)]
        for entry in [entry for entry in due if entry[0] <= now]:
            due.remove(entry)
            # PBS signals the sessions of the job's tasks, and LSF every process that it has tracked.
            tasks = [shell.pid, *(int(path.suffix[1:]) for path in folder.glob(f"{job['number']}.task.*"))]
            send(job, entry[1], tasks if is_pbs and entry[1] != signal.SIGKILL else None)
        time.sleep(0.1)
    send(job, signal.SIGKILL)
    store(job, state="ended", status=shell.returncode)


def cancel(job):
    if job["state"] == "held":
        store(job, state="ended", status=1)
    (folder / f"{job['number']}.cancel").touch()


def qsub(*args):
    script = sys.stdin.read()
    options = options_of("PBS", script, list(args))
    chunks = re.search(r"select=(\d+)(\S*)", " ".join(options))
    resources = dict(re.findall(r":(\w+)=(\w+)", chunks[2]))
    clock = re.search(r"walltime=(\d+):(\d+):(\d+)", " ".join(options))
    nodes = folder / f"nodes-{chunks[1]}"
    nodes.write_text("".join(f"{host}\n" for host in HOSTS[: int(chunks[1])]))
    threads = resources.get("ompthreads", resources["ncpus"])
    env = dict(os.environ) if "-V" in options else {"PATH": "/bin:/usr/bin"}
    env |= {"HOME": f"{folder}/home", "PBS_O_PATH": os.environ["PATH"], "PBS_JOBID": "@JOB@.head"}
    env |= {"PBS_NODEFILE": str(nodes), "OMP_NUM_THREADS": threads, "NCPUS": threads}
    limit = clock and int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    print(f"{submit('pbs', script, env, limit, None, '-h' in options)}.head")


def pbsdsh(_n, _index, _dashes, *command):
    """The task gets the job's variables and not the caller's, and no shell. Its status and output are not passed on."""
    job = load(os.environ["PBS_JOBID"])
    with (folder / f"{job['number']}.out").open("ab") as output:
        task = subprocess.Popen(
            command, env=job["env"], cwd=job["env"]["HOME"], stdout=output, stderr=output, start_new_session=True
        )
    (folder / f"{job['number']}.task.{task.pid}").touch()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: task.send_signal(number))
    task.wait()


def pbs_refusal(program, name, job):
    if not job:
        return fail(f"{program}: Unknown Job Id {name}", 153)
    if job["state"] == "ended":
        return fail(f"{program}: {name} Job has finished, use -x or -H to obtain historical job information", 35)
    return 0


def qstat(_full, *names):
    status = 0
    for name in names:
        job = load(name)
        if refusal := pbs_refusal("qstat", name, job):
            status = refusal
            continue
        print(f"Job Id: {name}\n    Job_Name = fm\n    job_state = {'H' if job['state'] == 'held' else 'R'}")
        if job["limit"]:
            print(f"    Resource_List.walltime = {time.strftime('%H:%M:%S', time.gmtime(job['limit']))}")
        print("    Variable_List = PBS_O_HOME=/home/a,\n\tPBS_O_LANG=C\n")
    return status


def qdel(name):
    return pbs_refusal("qdel", name, load(name)) or cancel(load(name))


def bsub(*args):
    script = sys.stdin.read()
    options = options_of("BSUB", script, list(args))
    tile = int(re.search(r"ptile=(\d+)", " ".join(options))[1])
    hosts = "".join(f"{host} {tile} " for host in HOSTS[: int(value_of("-n", options)) // tile])
    env = os.environ | {"HOME": f"{folder}/home", "LSB_JOBID": "@JOB@", "LSB_MCPU_HOSTS": hosts}
    minute = int((folder / "minute").read_text()) if (folder / "minute").exists() else 60
    limit, warning = (int(value_of(flag, options) or 0) * minute for flag in ("-W", "-wt"))
    warning = warning and (warning, value_of("-wa", options))
    print(
        f"Job <{submit('lsf', script, env, limit, warning, '-H' in options)}> is submitted to default queue <normal>."
    )


def blaunch(_n, _host, *words):
    return subprocess.call(["/bin/bash", "-c", " ".join(words)], stdin=subprocess.DEVNULL, start_new_session=True)


def bjobs(_noheader, _o, _columns, *names):
    status = 0
    for name in names:
        if job := load(name):
            ended = "EXIT" if job.get("status") else "DONE"
            print(name, {"held": "PSUSP", "running": "RUN", "ended": ended}[job["state"]])
        else:
            status = fail(f"Job <{name}> is not found", 255)
    return status


def bkill(name):
    job = load(name)
    if not job or job["state"] == "ended":
        return fail(f"Job <{name}>: {'Job has already finished' if job else 'No matching job found'}", 255)
    return cancel(job)


COMMANDS = {one.__name__: one for one in (qsub, pbsdsh, qstat, qdel, bsub, blaunch, bjobs, bkill, run)}
COMMANDS |= {"qrls": release, "bresume": release}

if __name__ == "__main__":
    sys.exit(COMMANDS[sys.argv[2]](*sys.argv[3:]))
