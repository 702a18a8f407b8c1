"""Trackers on loopback: MLflow's own server, a gate in front of it, and as much of W&B's as its client needs."""

import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MLFLOW_SERVER = """
from mlflow.server import app
from werkzeug.serving import make_server
server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""
# Both clients would otherwise report on themselves to their makers.
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@contextlib.contextmanager
def mlflow_server(folder):
    stores = {"_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/runs.db", "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder)}
    command = [sys.executable, "-c", MLFLOW_SERVER]
    env = os.environ | stores | NO_TELEMETRY
    with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            urllib.request.urlopen(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0")  # It makes its tables.
            yield url
        finally:
            server.kill()


class Server(ThreadingHTTPServer):
    """A subclass has `answer(method, path, body)`, which gives a status and a body."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.is_closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that was killed has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = self.server.answer(self.command, self.path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


class Gate(Server):
    """Its `mood` is `open`, `failing`, `hanging`, or `mute`: a request is carried out, but the answer is lost."""

    def __init__(self, target):
        super().__init__()
        self.target, self.mood = target, "open"
        self.mute_for = ""

    def answer(self, method, path, body):
        if self.mood == "hanging":
            self.is_closed.wait()
        if self.mood == "failing":
            return 503, b"{}"
        request = urllib.request.Request(self.target + path, body or None, {"Content-Type": "application/json"})
        request.method = method
        try:
            with urllib.request.urlopen(request) as response:
                answer = response.status, response.read()
        except urllib.error.HTTPError as error:
            answer = error.code, error.read()
        return (502, b"{}") if self.mood == "mute" and self.mute_for in path else answer


class WandbServer(Server):
    """Keeps each run's history by line, as the file stream sends it."""

    def __init__(self):
        super().__init__()
        self.histories, self.summaries, self.configs = {}, {}, {}

    def rows(self):
        (history,) = self.histories.values()
        return [json.loads(history[number]) for number in sorted(history)]

    def answer(self, method, path, body):
        if path == "/graphql":
            request = json.loads(body)
            name = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            return 200, json.dumps({"data": self._query(name, request.get("variables") or {})}).encode()
        if path.endswith("/file_stream"):
            run, files = path.split("/")[-2], json.loads(body).get("files", {})
            if history := files.get("wandb-history.jsonl"):
                self.histories[run].update(enumerate(history["content"], history["offset"]))
            if summary := files.get("wandb-summary.json"):
                self.summaries[run] = summary["content"][-1]
        return 200, b"{}"

    def _query(self, name, variables):
        run, project = variables.get("name"), {"name": "fmlaunch", "entity": {"name": "team"}}
        if name == "UpsertBucket":
            run = run or variables["id"]
            self.histories.setdefault(run, {})
            self.configs[run] = variables.get("config") or self.configs.get(run, "{}")
            return {"upsertBucket": {"bucket": {"id": run, "name": run, "displayName": run, "project": project}}}
        if name == "RunResumeStatus" and run in self.histories:
            history = self.histories[run]
            bucket = {
                "id": run,
                "name": run,
                "config": self.configs[run],
                "summaryMetrics": self.summaries.get(run, "{}"),
                "historyLineCount": len(history),
                "historyTail": json.dumps([history[max(history)]] if history else []),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "one", "flags": "{}", "teams": {"edges": []}}}


def offline_records(folder):
    """From the file that `wandb sync` would send. It is a LevelDB log, whose records are protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("*.wandb")
    content, at, pending, block = file.read_bytes(), 7, b"", 2**15
    while at + 7 <= len(content):
        if block - at % block < 7:
            at += block - at % block
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(pending)
            pending = b""


def offline_rows(folder):
    histories = (record.history for record in offline_records(folder) if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.item} for one in histories]
