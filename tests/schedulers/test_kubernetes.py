"""Against a real API server. No pod runs: there is no kubelet."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.files import write
from tests.support.namespaces import Bed
from tests.support.processes import wait_for

pytestmark = pytest.mark.kubernetes
JOB = ["--config=8b", "--scheduler=kubernetes", "--image=example.org/train:1", "--volume=work:/work", "--nnodes=4"]


class ApiServer(Bed):
    programs = ("etcd", "kube-apiserver", "kubectl", "openssl")

    def up(self):
        folder = self.folder = Path(tempfile.mkdtemp(prefix="kube-"))
        namespace = self.add_namespace("kube")
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
        write(folder / "tokens", "token,admin,1,system:masters\n")
        self.start("etcd", namespace, {}, "etcd", f"--data-dir={folder}/etcd")
        options = {"etcd-servers": "http://127.0.0.1:2379", "cert-dir": folder, "token-auth-file": folder / "tokens"}
        options |= dict.fromkeys(["service-account-key-file", "service-account-signing-key-file"], folder / "key")
        options |= dict.fromkeys(["bind-address", "advertise-address"], "127.0.0.1")
        options |= {"service-account-issuer": "https://localhost", "endpoint-reconciler-type": "none"}
        self.start("api", namespace, {}, "kube-apiserver", *(f"--{name}={value}" for name, value in options.items()))
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": {"token": "token"}}]}
        config |= {"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}
        self.wrap("kubectl", namespace)
        self.variables = {
            "KUBECONFIG": str(write(folder / "config", config)),
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }
        wait_for(lambda: self.kubectl("get", "namespace", "default").returncode == 0, 60)

    def kubectl(self, *args, **options):
        return subprocess.run(
            ["kubectl", *args], env=os.environ | self.variables, capture_output=True, text=True, **options
        )

    def down(self):
        super().down()
        shutil.rmtree(self.folder)


@pytest.fixture(scope="module")
def server():
    with ApiServer.running() as server:
        yield server


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--device=cpu", "--time=2h", "--mem=64G", "--partition=default"],
        ["--model_unique=2.4B_'run' é" + "x" * 99, "--entry=x.py"],
    ],
)
def test_manifests_pass_the_servers_dry_run(server, dry, flags):
    manifest = dry(*JOB, *flags)["script"]
    done = server.kubectl("apply", "--dry-run=server", "--filename=-", input=manifest)
    assert done.returncode == 0, done.stderr
    assert server.kubectl(
        "apply", "--dry-run=server", "--filename=-", input=manifest.replace("subdomain", "subdomian")
    ).returncode


def test_a_job_is_created_shown_and_deleted(server, fm, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    assert fm(*JOB, "--model_unique=run", "--json").json["job_id"].startswith("default/fm-run-")
    assert fm("status", "run", "--json").json["state"] == "queued"
    assert fm("stop", "run", "--json").json["state"] == "stopped"
    assert "fm-run" not in server.kubectl("get", "jobs,services").stdout
