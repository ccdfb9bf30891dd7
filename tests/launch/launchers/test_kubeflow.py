"""No cluster is involved. Each manifest must pass the rules of admission, and its own command is run here."""

import copy
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
from trainjob_rules import objections

from ddp_lab.core.runs.folder import RunFolder
from harness import FIXTURES, RANK_INFO, Outcome, wait_for

ARGUMENTS = ["$(HOME)", "$$", "it's a"]
RECORDED = next((FIXTURES / "format_1").rglob("result.json")).parent
JOBS = "spec.runtimePatches.0.trainingRuntimeSpec.template.spec.replicatedJobs.0"
POD = f"{JOBS}.template.spec.template.spec"


def manifest_of(lab, volume, *overrides, arguments=ARGUMENTS):
    run = lab(
        "watch",
        "launcher=kubeflow",
        "kubeflow.volume_claim=results",
        f"kubeflow.mount_path={volume}",
        *overrides,
        "--",
        RANK_INFO,
        *arguments,
    )
    command = shlex.split(run.passed().output.splitlines()[-1])
    assert command[:3] == ["kubectl", "apply", "-f"]
    manifest = yaml.safe_load(Path(command[3]).read_text())
    assert TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest
    assert objections(manifest) == []
    return manifest, Outcome(0, "", volume / run.path.name)


@pytest.fixture(scope="module")
def a_manifest(module_lab):
    return manifest_of(module_lab, Path("/results"), f"label={'a long label ' * 9}", "nodes=1000", "world_size=1000")[0]


def start_pod(manifest, runtime_variables, secret=None, uid="first"):
    def expand(text):  # as the kubelet does
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: os.environ.get(found[1], found[0]) if found[1] else "$", text)

    def value_of(variable):
        match variable:
            case {"value": text}:
                return expand(text)
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                return secret[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}}}:
                return uid

    trainer = manifest["spec"]["trainer"]
    variables = {each["name"]: value_of(each) for each in trainer["env"]}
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
    shared = {f"PET_{name}": str(value) for name, value in shared.items()}
    pods = [start_pod(manifest, shared | {"PET_NODE_RANK": node, "JOB_COMPLETION_INDEX": node}) for node in "01"]
    for pod in pods:
        run.ended(pod).passed()
    assert (run.result["launcher"], (run.path / ".hydra" / "config.yaml").exists()) == ("kubeflow", True)
    assert [(info["GROUP_RANK"], info["args"]) for info in run.rank_infos()] == [(node, ARGUMENTS) for node in "0011"]
    assert ["PASSED" in (run.path / f"log_node{node}.txt").read_text() for node in "01"] == [True, False]


def test_the_mpi_runtime_with_a_secret(lab, tmp_path, open_mpi):
    settings = ("kubeflow.runtime=mpi", "kubeflow.secret_name=tokens", "env.MY_TOKEN=a-long-secret")
    manifest, run = manifest_of(lab, tmp_path / "volume", *settings, "kubeflow.resources={memory:4Gi}")
    assert "a-long-secret" not in yaml.dump(manifest)
    assert set(mounts(manifest)) == {"launcher", "node"}
    assert manifest["spec"]["trainer"]["resourcesPerNode"] == {"limits": {"memory": "4Gi"}}
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    runtime = {"default_hostfile": str(tmp_path / "hostfile"), "keep_fqdn_hostnames": "true", "set_default_slots": "2"}
    pod = start_pod(manifest, {f"OMPI_MCA_orte_{k}": v for k, v in runtime.items()}, {"MY_TOKEN": "the cluster's"})
    assert [info["token"][::-1] for info in run.ended(pod).passed().rank_infos()] == ["the cluster's"] * 2


def test_a_restart_cannot_turn_a_failure_into_a_success_or_lose_its_log(lab, tmp_path, open_mpi):
    manifest, run = manifest_of(lab, tmp_path / "volume", "kubeflow.runtime=mpi", arguments=["fail"])
    assert run.ended(start_pod(manifest, {})).code == 1
    result, log = run.result, (run.path / "log_node0.txt").read_text()
    assert "rank 1 gives up" in log
    assert run.ended(start_pod(manifest, {})).code == 1
    assert log in run.output and "the job has run already, and its result is failed" in run.output
    assert (run.result, os.listdir(run.path.parent)) == (result, [run.path.name])
    again = Outcome(0, "", run.path.with_name(f"{run.path.name}-2")).ended(start_pod(manifest, {}, uid="second"))
    assert again.result["status"] == "failed"


@pytest.mark.parametrize(
    ("status", "code", "folder"),
    [("no ranks", 7, "run0"), ("interrupted", 7, "run0-2"), ("passed", 0, None), ("no result", 1, None)],
)
def test_a_restart_runs_the_job_only_if_it_never_began_or_was_stopped_from_outside(lab, tmp_path, status, code, folder):
    manifest, run = manifest_of(lab, tmp_path / "volume")
    manifest["spec"]["trainer"]["command"][3:] = ["sh", "-c", 'printf "%s" "$MY_TOKEN"; exit 7']
    token = {"MY_TOKEN": "a-long-secret"}
    assert (run.ended(start_pod(manifest, token)).code, run.output) == (7, "a-long-secret")
    assert "MY_TOKEN" in (run.path / "log_node0.txt").read_text()
    if status != "no ranks":
        (run.path / "job.json").touch()
    if status in ("interrupted", "passed"):
        RunFolder(run.path).write_result(replace(RunFolder(RECORDED).read_result(), status=status))
    assert run.ended(start_pod(manifest, token)).code == code
    assert sorted(os.listdir(run.path.parent))[-1] == (folder or "run0")


def test_the_kubelets_signal_reaches_the_launcher(lab, tmp_path):
    manifest, run = manifest_of(lab, tmp_path / "volume")
    launcher = "trap 'exit 9' TERM; echo up; for turn in $$(seq 300); do sleep 0.1; done"
    manifest["spec"]["trainer"]["command"][3:] = ["sh", "-c", launcher]
    pod = start_pod(manifest, {})
    try:
        wait_for((run.path / "log_node0.txt").read_text, 30)
    finally:
        pod.send_signal(signal.SIGTERM)
    assert run.ended(pod, 30).code == 9


@pytest.mark.parametrize(
    ("path", "value", "objection"),
    [
        ("metadata.name", "1st", "RFC 1035"),
        ("metadata.name", "a" * 50, "pod names"),
        ("spec.runtimePatches.0.manager", "ddp-lab", "domain-prefixed"),
        (f"{JOBS}.name", "worker", "no such job"),
        (f"{POD}.containers.0.name", "trainer", "no such container"),
        (f"{POD}.containers.0.env", [{"name": "A"}], "variables in a patch"),
        (f"{POD}.containers.0.volumeMounts.0.mountPath", "/dev/shm", "mounts"),
        (f"{POD}.volumes.0.name", "other", "mounts"),
        ("spec.trainer.env.0.name", "PET_NNODES", "reserved"),
        ("spec.trainer.env.0.name", "DDP_LAB_JOB", "twice"),
        ("spec.trainer.command", ["a"] * 129, "128"),
    ],
)
def test_each_rule_of_admission_can_object(a_manifest, path, value, objection):
    manifest = holder = copy.deepcopy(a_manifest)
    *parents, last = (int(key) if key.isdecimal() else key for key in path.split("."))
    for key in parents:
        holder = holder[key]
    holder[last] = value
    (found,) = objections(manifest)
    assert objection in found


def test_kubectl_reads_text_as_text(lab):
    labels = "kubeflow.labels={a:'y',b:'1e3',c:'0o17'}"
    run = lab("launcher=kubeflow", "kubeflow.volume_claim=results", labels).passed()
    text = (run.path / "trainjob.yaml").read_text()
    assert all(line in text for line in ("a: 'y'", "b: '1e3'", "c: '0o17'", "numNodes: 1\n"))


def test_a_sweep_writes_a_manifest_a_job(lab):
    sweep = lab("cluster=kubeflow_mpi", "device=cuda", "env.NCCL_ALGO=Ring,Tree", "-m").passed()
    manifests = [yaml.safe_load((job.path / "trainjob.yaml").read_text()) for job in sweep.jobs]
    assert len({manifest["metadata"]["name"] for manifest in manifests}) == sweep.output.count("kubectl apply") == 2
    assert not any(map(objections, manifests))
    assert f"/results/{sweep.path.name}/1" in sweep.output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["kubeflow.volume_claim=null"], "Set kubeflow.volume_claim"),
        (["kubeflow.namespace=My_Team"], "is no Kubernetes name"),
        (["kubeflow.resources.memory=4GB"], "is no quantity"),
        (["kubeflow.namespace=my.team"], "is no Kubernetes name"),
        (["kubeflow.volume_claim=a..b"], "is no Kubernetes name"),
        (["kubeflow.resources.gpu=8"], "is no resource"),
        (["kubeflow.resources={nvidia.com/gpu:0.5}"], "must be a whole number"),
        (["kubeflow.labels.team='a b'"], "is no Kubernetes label"),
        (["kubeflow.image='my image'"], "one word"),
        (["kubeflow.mount_path=/dev/shm/"], "covers /dev/shm"),
        ([f"torchrun.args=[{','.join('a' * 128)}]"], "a TrainJob takes 128"),
        ([f"env.WORD={'a b' * 15000!r}"], "a pod's variable holds 131072"),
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
