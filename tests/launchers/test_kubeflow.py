"""No cluster is involved: a manifest's own command is run here, with the variables that its runtime sets."""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

from harness import SEAT, Outcome

ARGUMENTS = ["$(HOME)", "$$", "it's a"]


def manifest_of(lab, volume, *overrides):
    run = lab(
        "watch",
        "launcher=kubeflow",
        "kubeflow.volume_claim=results",
        f"kubeflow.mount_path={volume}",
        *overrides,
        "--",
        SEAT,
        *ARGUMENTS,
    )
    command = shlex.split(run.passed().output.splitlines()[-1])
    assert command[:3] == ["kubectl", "apply", "-f"]
    manifest = yaml.safe_load(Path(command[3]).read_text())
    assert TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest
    return manifest, Outcome(0, "", volume / run.path.name)


def start_pod(manifest, runtime_variables, secret=None):
    def expand(text):  # as the kubelet does
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: os.environ.get(found[1], found[0]) if found[1] else "$", text)

    trainer = manifest["spec"]["trainer"]
    variables = {
        each["name"]: expand(each["value"]) if "value" in each else secret[each["valueFrom"]["secretKeyRef"]["key"]]
        for each in trainer["env"]
    }
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.Popen(
        list(map(expand, trainer["command"])),
        env=environment | runtime_variables | variables,
        cwd="/",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def mounts(manifest):
    (patch,) = manifest["spec"]["runtimePatches"]
    jobs = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    pods = {job["name"]: job["template"]["spec"]["template"]["spec"] for job in jobs}
    return {
        name: (
            pod["volumes"][0]["persistentVolumeClaim"]["claimName"],
            pod["containers"][0]["volumeMounts"][0]["mountPath"],
        )
        for name, pod in pods.items()
    }


def test_the_torch_runtime(lab, tmp_path):
    manifest, run = manifest_of(lab, tmp_path / "volume", "nodes=2", "world_size=4", "label=Größe 25 / B")
    trainer = manifest["spec"]["trainer"]
    assert re.fullmatch(r"[a-z][a-z0-9-]{1,40}", manifest["metadata"]["name"])
    assert mounts(manifest) == {"node": ("results", str(tmp_path / "volume"))}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {
        "NNODES": trainer["numNodes"],
        "NPROC_PER_NODE": trainer["numProcPerNode"],
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    pods = [
        start_pod(manifest, {f"PET_{name}": str(value) for name, value in (shared | {"NODE_RANK": node}).items()})
        for node in (0, 1)
    ]
    for pod in pods:
        run.ended(pod).passed()
    assert (run.result["launcher"], (run.path / ".hydra" / "config.yaml").exists()) == ("kubeflow", True)
    assert [(seat["GROUP_RANK"], seat["args"]) for seat in run.seats()] == [(node, ARGUMENTS) for node in "0011"]


def test_the_mpi_runtime_with_a_secret(lab, tmp_path, open_mpi):
    settings = ("kubeflow.runtime=mpi", "kubeflow.secret_name=tokens", "env.MY_TOKEN=a-long-secret")
    manifest, run = manifest_of(lab, tmp_path / "volume", *settings, "kubeflow.resources={memory:4Gi}")
    assert "a-long-secret" not in yaml.dump(manifest)
    assert set(mounts(manifest)) == {"launcher", "node"}
    assert manifest["spec"]["trainer"]["resourcesPerNode"] == {"limits": {"memory": "4Gi"}}
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    runtime = {"default_hostfile": str(tmp_path / "hostfile"), "keep_fqdn_hostnames": "true", "set_default_slots": "2"}
    pod = start_pod(manifest, {f"OMPI_MCA_orte_{k}": v for k, v in runtime.items()}, {"MY_TOKEN": "the cluster's"})
    assert [seat["token"][::-1] for seat in run.ended(pod).passed().seats()] == ["the cluster's"] * 2


def test_a_sweep_writes_a_manifest_a_job(lab):
    sweep = lab("cluster=kubeflow_mpi", "device=cuda", "env.NCCL_ALGO=Ring,Tree", "-m").passed()
    manifests = [yaml.safe_load((job.path / "trainjob.yaml").read_text()) for job in sweep.jobs]
    assert len({manifest["metadata"]["name"] for manifest in manifests}) == sweep.output.count("kubectl apply") == 2
    assert f"/results/{sweep.path.name}/1" in sweep.output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["kubeflow.volume_claim=null"], "Set kubeflow.volume_claim"),
        (["kubeflow.namespace=My_Team"], "is no Kubernetes name"),
        (["kubeflow.resources.memory=4GB"], "is no quantity"),
        (["kubeflow.mount_path=results"], "must be absolute"),
        (["backend=mpi"], "Set kubeflow.runtime=mpi"),
        (["env.HF_TOKEN=a-long-secret"], "name that with kubeflow.secret_name"),
    ],
)
def test_refusals(lab, overrides, message):
    outcome = lab("launcher=kubeflow", "kubeflow.volume_claim=results", *overrides)
    assert (outcome.code, message in outcome.output) == (2, True), outcome.output


@pytest.mark.parametrize(
    "job",
    [
        "watch -- /app/train.py",
        "workload=sft workload.dataset=/data/rows.jsonl",
        "workload=sft workload.model=/models/ours",
    ],
)
def test_files_need_exist_only_in_the_pods(lab, job):
    first, *rest = job.split()
    assert lab(first, *rest).code == 2
    assert "kubectl apply" in lab(first, "launcher=kubeflow", "kubeflow.volume_claim=results", *rest).passed().output
