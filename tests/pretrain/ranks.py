"""Real ranks that cost a test little.

Imports and cold caches are most of what a small job takes. So the ranks are forked from a server that has done the
imports, and each group of them stays for the next tests, unless a job fails. Mark a test that uses them `on_ranks`.
"""

import atexit
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from launcher.config.trainer_args import parse_trainer_args
from launcher.pretrain.build import build_trainer
from launcher.pretrain.entry import reporting_errors
from tests.support.files import ROOT
from tests.support.fork_server import LEAN_FOLDER
from tests.support.training import entry_args, losses

LIMIT_S = 240
MOST_JOBS = 12
"""Of one group of ranks. Each job leaves threads of gloo's behind, which poll; a hundred take a tenth of a core."""
PRELOADED = [
    __name__,
    "transformers.models.granite.modeling_granite",
    "transformers.models.llama.modeling_llama",
]

on_ranks = pytest.mark.xdist_group("ranks")
"""Keeps these tests in one of pytest's workers, so that they share the ranks."""


def train_as_rank(args):
    build_trainer(parse_trainer_args(args)).train()


def train_on_ranks(ranks, run, model=None, *, worker=train_as_rank, **flags):
    """Returns the losses."""
    call_on_ranks(ranks, worker, entry_args(run, model, n_gpus=ranks, **flags))
    return losses(run)


def call_on_ranks(ranks, function, *args):
    """Each rank's result. It is called in this test's folder and environment, with torchrun's variables."""
    group = _idle_groups.pop(ranks, None) or _RankGroup(ranks)
    try:
        results = group.call(function, args)
    except BaseException:
        group.kill()
        raise
    if group.jobs < MOST_JOBS:
        _idle_groups[ranks] = group
    else:
        group.kill()
    return results


def output_of(rank):
    """What it printed in the latest call."""
    return Path(f"rank-{rank}.log").read_text()


class _RankGroup:
    def __init__(self, ranks):
        forking = multiprocessing.get_context("forkserver")
        forking.set_forkserver_preload(PRELOADED)
        path = os.pathsep.join([str(LEAN_FOLDER), str(ROOT), *sys.path])
        with patch.dict(os.environ, PYTHONPATH=path, TRANSFORMERS_VERBOSITY="error"):
            multiprocessing.forkserver.ensure_running()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
        }

        self.jobs = 0
        self.pipes, self.processes = [], []
        for rank in range(ranks):
            ours, theirs = forking.Pipe()
            variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = forking.Process(target=_serve, args=(theirs, variables))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.kill)

    def call(self, function, args):
        self.jobs += 1
        for pipe in self.pipes:
            pipe.send((os.getcwd(), dict(os.environ), function, args))
        deadline = time.monotonic() + LIMIT_S
        results = {}
        while len(results) < len(self.pipes):
            waiting = [pipe for pipe in self.pipes if pipe not in results]
            ready = multiprocessing.connection.wait(waiting, timeout=max(0, deadline - time.monotonic()))
            assert ready, f"the ranks hang:\n{output_of(0)[-4000:]}"
            for pipe in ready:
                try:
                    results[pipe] = pipe.recv()
                except EOFError:
                    rank = self.pipes.index(pipe)
                    self.processes[rank].join(10)  # For the end of its traceback.
                    pytest.fail(f"rank {rank} failed:\n{output_of(rank)[-4000:]}", pytrace=False)
        return [results[pipe] for pipe in self.pipes]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join(LIMIT_S)


_idle_groups: dict[int, _RankGroup] = {}


def _serve(pipe, variables):
    """A rank's life. Any error ends it, as does the end of the tests' process."""

    def answer_calls():
        while True:
            folder, environment, function, args = pipe.recv()
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment | variables)
            with open(f"rank-{variables['RANK']}.log", "w") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            pipe.send(function(*args))

    gc.freeze()  # A collection would walk, and so copy, all that the server imported.
    os.environ.update(variables)
    sys.exit(reporting_errors(answer_calls))
