"""A real Kubernetes API server on loopback. It has no node, so no pod ever runs."""

import itertools
import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support.redis import free_port


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()

    def run(self, *command, stdin="", check=True):
        """kubectl or helm, which see this cluster and none of the user's."""
        env = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        env["KUBECONFIG"] = str(self._folder / "kubeconfig")
        done = subprocess.run(
            list(map(str, command)), input=stdin, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    def apply(self, namespace, objects, check=True):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        strictly = ("--server-side", "--validate=strict", "--warnings-as-errors")
        return self.run(
            "kubectl", "-n", namespace, "apply", *strictly, "-f-", stdin=listed, check=check
        )

    def namespace(self, level):
        """A new one that warns of any workload below this Pod Security level."""
        name = f"test-{next(self._numbers)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/warn": level}}
        self.apply(name, [{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])
        return name


@contextmanager
def running_cluster(folder):
    cluster, token = Cluster(folder), secrets.token_hex(16)
    port = free_port()
    api = f"https://127.0.0.1:{port}"
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    cluster.run("openssl", "genrsa", "-out", folder / "sa.key", "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": api, "certificate-authority": "certs/apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    commands = (
        f"""etcd --data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients}
        --listen-peer-urls {peers} --initial-advertise-peer-urls {peers}
        --initial-cluster default={peers}""",
        f"""kube-apiserver --etcd-servers {clients} --bind-address 127.0.0.1 --secure-port {port}
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certs
        --token-auth-file tokens.csv --authorization-mode RBAC
        --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer {api}
        --service-account-key-file sa.key --service-account-signing-key-file sa.key""",
    )
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        deadline = time.monotonic() + 45
        while cluster.run("kubectl", "get", "--raw", "/readyz", check=False).returncode:
            assert time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
            time.sleep(0.5)
        yield cluster
