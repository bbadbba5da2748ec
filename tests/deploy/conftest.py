import json
import subprocess

import pytest

from harness.servers import Process, eventually, free_port

CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
            "-days",
            "1",
            "-subj",
            "/CN=test",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
        ],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    return folder / "cert.pem", folder / "key.pem"


def definition_of(kind, api_version):
    """Enough for the API server to take the kind. Its fields are not checked."""
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, certificate):
    """Runs kubectl or helm against a real kube-apiserver on loopback. It has no nodes."""
    folder = tmp_path_factory.mktemp("cluster")
    cert, key = certificate
    store, peer, port = free_port(), free_port(), free_port()
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [
            {
                "name": "test",
                "cluster": {
                    "server": f"https://127.0.0.1:{port}",
                    "certificate-authority": str(cert),
                },
            }
        ],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
    }
    (folder / "config").write_text(json.dumps(config))

    def run(*command, stdin=None, check=True):
        command = [*map(str, command), "--kubeconfig", folder / "config"]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result

    etcd = f"etcd --data-dir {folder}/etcd --listen-client-urls http://127.0.0.1:{store} "
    etcd += f"--advertise-client-urls http://127.0.0.1:{store} --listen-peer-urls http://127.0.0.1:{peer}"
    api = (
        f"kube-apiserver --etcd-servers http://127.0.0.1:{store} --secure-port {port} "
        "--bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none "
        f"--tls-cert-file {cert} --tls-private-key-file {key} --cert-dir {folder} "
        f"--token-auth-file {folder}/tokens.csv --authorization-mode RBAC "
        f"--service-account-key-file {key} --service-account-signing-key-file {key} "
        "--service-account-issuer test --service-cluster-ip-range 10.96.0.0/24"
    )
    with Process(etcd.split(), store), Process(api.split(), port):
        eventually(
            lambda: not run("kubectl", "get", "namespace", "default", check=False).returncode,
            90,
            0.5,
        )
        for kind in CUSTOM_KINDS.items():
            run("kubectl", "create", "-f", "-", stdin=json.dumps(definition_of(*kind)))
        run("kubectl", "wait", "--for", "condition=established", "crd", "--all")
        run(
            "kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"
        )
        yield run
