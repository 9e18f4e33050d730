"""Real helm and kubectl, and a real API server on loopback. It has no kubelet or controller, so no pod ever runs."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme
import yaml

from tests.support.waiting import free_port, wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
OPERATOR_KINDS = {"PodMonitor": "v1", "PrometheusRule": "v1", "AlertmanagerConfig": "v1alpha1"}


def tool(name):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/bin")]))
    assert found, f"{name} is not installed; run scripts/get-tools"
    return found


def run(name, *arguments, stdin="", kubeconfig=os.devnull, check=True):
    """Never sees the developer's own cluster, nor the one that the tests may be running in."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(("KUBE", "HELM_"))}
    result = subprocess.run(
        [tool(name), *map(str, arguments)],
        input=stdin,
        env=env | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def documents(text):
    # A bare `=`, as in `matchType: =`, is a string to Kubernetes but a special tag to PyYAML.
    class Loader(yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):
        pass

    Loader.add_constructor("tag:yaml.org,2002:value", Loader.construct_yaml_str)
    return [document for document in yaml.load_all(text, Loader) if document]


def render(values=None, *arguments, chart=CHART):
    """The chart's objects, as a list for each kind."""
    text = run("helm", "template", "te", chart, "-f", "-", *arguments, stdin=json.dumps(values or {})).stdout
    objects = {}
    for document in documents(text):
        objects.setdefault(document["kind"], []).append(document)
    return objects


class Cluster:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig

    def helm(self, *arguments, **options):
        return run("helm", *arguments, kubeconfig=self.kubeconfig, **options)

    def kubectl(self, *arguments, **options):
        cache = f"--cache-dir={self.kubeconfig.parent / 'cache'}"
        return run("kubectl", cache, *arguments, kubeconfig=self.kubeconfig, **options)

    def get(self, kinds, *arguments):
        return json.loads(self.kubectl("get", kinds, "--all-namespaces", "-o", "json", *arguments).stdout)["items"]

    def add_operator_kinds(self):
        """From the folder TEST_CRDS_DIR, with the Prometheus Operator's CRDs. Without it, any field is accepted."""
        if folder := os.environ.get("TEST_CRDS_DIR"):
            self.kubectl("apply", "--server-side", "-f", folder)
        else:
            crds = [_permissive_crd(*each) for each in OPERATOR_KINDS.items()]
            self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(crds))
        wait_for(lambda: self.kubectl("get", ",".join(OPERATOR_KINDS), check=False).returncode == 0, what="the CRDs")


def _permissive_crd(kind, version):
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": anything}],
        },
    }


@contextmanager
def _daemon(folder, name, flags):
    with (folder / f"{name}.log").open("w") as log:
        command = [tool(name), *(f"--{flag}={value}" for flag, value in flags.items())]
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _write_credentials(folder, port):
    authority, token = trustme.CA(key_type=trustme.KeyType.RSA), secrets.token_hex(16)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.key")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "ca.pem")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    return folder / "kubeconfig"


@contextmanager
def api_server(folder):
    """Yields a `Cluster`."""
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    cluster = Cluster(_write_credentials(folder, port))
    daemons = {
        "etcd": {
            "data-dir": "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        },
        "kube-apiserver": {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": "server.pem",
            "tls-private-key-file": "server.pem",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-account-issuer": f"https://127.0.0.1:{port}",
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
        },
    }
    with ExitStack() as stack:
        processes = [stack.enter_context(_daemon(folder, *each)) for each in daemons.items()]

        def logs():
            return "\n".join((folder / f"{name}.log").read_text()[-3000:] for name in daemons)

        def ready():
            assert all(process.poll() is None for process in processes), logs()
            return cluster.kubectl("get", "--raw", "/readyz", check=False).returncode == 0

        wait_for(ready, 120, logs)
        yield cluster
