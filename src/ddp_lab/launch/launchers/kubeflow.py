"""launcher=kubeflow: writes a Kubeflow Trainer v2 TrainJob that carries the resolved job with it."""

import json
import re
import secrets
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from ddp_lab.core.errors import InvalidInput, Unsupported
from ddp_lab.core.job import Job
from ddp_lab.core.secrets import CARRIER, placeholders_in
from ddp_lab.launch.control import KEY_VARIABLE
from ddp_lab.launch.launchers.base import JOB_VARIABLE, Exporter, Launch
from ddp_lab.launch.launchers.kubeflow_pod import UID_VARIABLE
from ddp_lab.launch.launchers.mpirun import open_mpi_options

_RUNTIMES = {"torch": "torch-distributed", "mpi": "deepspeed-distributed"}
_PODS = {"torch": ("node",), "mpi": ("launcher", "node")}  # in each, the container is called `node`
_UNUSED = ("origin", "label", "slurm")  # the pods need no secret that stands only there
_MANAGER = "ddp-lab.local/launcher"  # the admission webhook takes only a path that begins with a domain
_SHARED_MEMORY = "/dev/shm"
_JOB_UID = "metadata.labels['batch.kubernetes.io/controller-uid']"
_MOST_ITEMS, _MOST_IMAGE_CHARACTERS = 128, 500  # limits of the TrainJob's schema
_MOST_VARIABLE_BYTES = 2**17  # Linux starts no process with a longer one
_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = rf"(?=[^/]{{1,253}}(/|$)){_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_NAMES = {"volume_claim": _DOMAIN, "namespace": _DNS_LABEL, "runtime_name": _DOMAIN, "secret_name": _DOMAIN}
_OWN_RESOURCES = r"cpu|memory|ephemeral-storage|hugepages-\w+"
_QUANTITY = re.compile(r"\d+(\.\d+)?([mkMGTP]|[KMGTP]i)?")


class Kubeflow(Exporter):
    def check(self, job: Job) -> None:
        settings = job.kubeflow
        if settings.volume_claim is None:
            raise InvalidInput("launcher=kubeflow needs a volume for the results. Set kubeflow.volume_claim.")
        for key, pattern in _NAMES.items():
            if (name := getattr(settings, key)) is not None and not re.fullmatch(pattern, name):
                raise InvalidInput(f"kubeflow.{key}={name} is no Kubernetes name. Use a-z, 0-9 and - only.")
        if not settings.mount_path.startswith("/"):
            raise InvalidInput(f"kubeflow.mount_path={settings.mount_path} must be absolute, such as /results.")
        if PurePosixPath(_SHARED_MEMORY).is_relative_to(settings.mount_path):
            raise InvalidInput(f"kubeflow.mount_path={settings.mount_path} covers {_SHARED_MEMORY}. Use /results.")
        if settings.image and not re.fullmatch(rf"\S{{1,{_MOST_IMAGE_CHARACTERS}}}", settings.image):
            raise InvalidInput(f"kubeflow.image must be one word of at most {_MOST_IMAGE_CHARACTERS} characters.")
        for name, value in settings.labels.items():
            if not re.fullmatch(f"({_DOMAIN}/)?{_WORD}", name) or not re.fullmatch(f"({_WORD})?", value):
                raise InvalidInput(
                    f"kubeflow.labels: {name}={value} is no Kubernetes label. Use at most 63 of A-Z, a-z, 0-9, -, _ "
                    "and ., with a letter or digit at each end. The name may follow a domain and a /."
                )
        for name, amount in settings.resources.items():
            _check_resource(name, amount)
        if job.backend.name == "mpi" and settings.runtime != "mpi":
            raise InvalidInput("backend=mpi needs ranks that mpirun started. Set kubeflow.runtime=mpi.")

    def export(self, launch: Launch) -> list[str]:
        results, settings = _results_folder(launch), launch.job.kubeflow
        manifest = _validated(_train_job(launch, results))
        path = launch.folder.write_launcher_file("trainjob.yaml", yaml.dump(manifest, None, _Dumper, sort_keys=False))
        caveat = "note: Kubeflow gives kubeflow.image to the launcher pod only. The runtime's nodes need it too."
        return [
            *([caveat] if settings.runtime == "mpi" and settings.image else []),
            f"Wrote the TrainJob {manifest['metadata']['name']}. Its results will be in {results}, "
            f"on the volume {settings.volume_claim}. Submit it with:",
            f"  kubectl apply -f {shlex.quote(str(path))}",
        ]


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that PyYAML takes for text, and kubectl for a flag or a number, such as `n` and `1e3`."""


_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"[yYnN]$|[-+]?\.?\d[\w.+-]*$"), None)


def _check_resource(name: str, amount: str) -> None:
    """Kubernetes would admit the TrainJob, and then refuse its pods."""
    if not _QUANTITY.fullmatch(amount):
        raise InvalidInput(f"kubeflow.resources: {name}={amount} is no quantity. Write 8, 500m or 64Gi.")
    if re.fullmatch(_OWN_RESOURCES, name):
        return
    if not re.fullmatch(f"{_DOMAIN}/{_WORD}", name):
        raise InvalidInput(f"kubeflow.resources: {name} is no resource. Write cpu, memory or, say, nvidia.com/gpu.")
    if not re.fullmatch(r"\d+(\.0+)?([kMGTP]|[KMGTP]i)?", amount):
        raise InvalidInput(f"kubeflow.resources: {name}={amount} must be a whole number.")


def _results_folder(launch: Launch) -> PurePosixPath:
    """A sweep's jobs stand side by side on the volume, as they would here."""
    path, root = launch.folder.path, Path(launch.job.output_root).expanduser().absolute()
    if not path.parent.is_relative_to(root):
        root = path.parent.parent if path.name.isdecimal() else path.parent
    return PurePosixPath(launch.job.kubeflow.mount_path) / path.relative_to(root)


def _train_job(launch: Launch, results: PurePosixPath) -> dict[str, Any]:
    job, settings = launch.job, launch.job.kubeflow
    parcel: dict[str, Any] = {
        "folder": str(results),
        "job": launch.folder.read_job(),
        "hydra": launch.folder.read_hydra(),
    }
    variables: list[dict[str, Any]] = [
        {"name": KEY_VARIABLE, "value": secrets.token_hex(16)},
        *(_from_secret(job, name) for name in placeholders_in(parcel["job"] | dict.fromkeys(_UNUSED))),
        {"name": JOB_VARIABLE, "value": _literal(json.dumps(parcel))},
    ]
    entry = ["-m", "ddp_lab.cli.carried"]
    if settings.runtime == "mpi":
        forwarded = [word for variable in variables for word in ("-x", variable["name"])]
        command = ["mpirun", "--allow-run-as-root", *open_mpi_options(job), *forwarded, job.python or "python", *entry]
    else:  # torchrun takes the sizes and the address from the runtime's PET_ variables
        torchrun = [job.python, "-m", "torch.distributed.run"] if job.python else ["torchrun"]
        command = [*torchrun, *job.torchrun.args, *entry]
    command = [job.python or "python3", "-m", "ddp_lab.launch.launchers.kubeflow_pod", *command]
    variables.append({"name": UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": _JOB_UID}}})
    _check_sizes(command, variables, parcel)
    trainer = {
        "image": settings.image,
        "command": [_literal(word) for word in command],
        "numNodes": job.nodes,
        "numProcPerNode": job.world_size // job.nodes,
        "resourcesPerNode": {"limits": settings.resources} if settings.resources else None,
        "env": variables,
    }
    stem = re.sub(r"[^a-z0-9]+", "-", f"ddp-lab-{job.label or job.workload.name}".lower())[:32].rstrip("-")
    metadata = {"name": f"{stem}-{secrets.token_hex(3)}", "namespace": settings.namespace, "labels": settings.labels}
    pods = [{"name": name, "template": {"spec": {"template": {"spec": _pod(job)}}}} for name in _PODS[settings.runtime]]
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {name: value for name, value in metadata.items() if value},
        "spec": {
            "runtimeRef": {"name": settings.runtime_name or _RUNTIMES[settings.runtime]},
            "runtimePatches": [
                {"manager": _MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": pods}}}}
            ],
            "trainer": {name: value for name, value in trainer.items() if value},
        },
    }


def _check_sizes(command: list[str], variables: list[dict[str, Any]], parcel: dict[str, Any]) -> None:
    if max(len(command), len(variables)) > _MOST_ITEMS:
        raise InvalidInput(
            f"The pods' command has {len(command)} words and {len(variables)} variables, and a TrainJob takes "
            f"{_MOST_ITEMS} of each. Shorten torchrun.args or mpirun.args, or use fewer secrets."
        )
    if (size := len(json.dumps(parcel))) > _MOST_VARIABLE_BYTES - 64:  # its name, and a longer folder's
        raise InvalidInput(
            f"The job's config takes {size} bytes, and a pod's variable holds {_MOST_VARIABLE_BYTES}. "
            "Put long values into a file on the volume."
        )


def _pod(job: Job) -> dict[str, Any]:
    # A container's own /dev/shm has 64 MB, too little for NCCL and for data loaders.
    mounts = {"ddp-lab-results": job.kubeflow.mount_path, "ddp-lab-shm": _SHARED_MEMORY}
    return {
        "volumes": [
            {"name": "ddp-lab-results", "persistentVolumeClaim": {"claimName": job.kubeflow.volume_claim}},
            {"name": "ddp-lab-shm", "emptyDir": {"medium": "Memory"}},
        ],
        "containers": [{"name": "node", "volumeMounts": [{"name": k, "mountPath": v} for k, v in mounts.items()]}],
    }


def _from_secret(job: Job, entry: str) -> dict[str, Any]:
    if job.kubeflow.secret_name is None:
        raise InvalidInput(
            f"The config holds the secret {entry}, which must not stand in a manifest. "
            f"Put it into a Kubernetes Secret under the key {entry}, and name that with kubeflow.secret_name."
        )
    return {"name": CARRIER + entry, "valueFrom": {"secretKeyRef": {"name": job.kubeflow.secret_name, "key": entry}}}


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and values, and turns $$ into $."""
    return text.replace("$", "$$")


def _validated(manifest: dict[str, Any]) -> dict[str, Any]:
    try:
        from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
    except ImportError:
        raise Unsupported(
            "launcher=kubeflow checks its manifest against Kubeflow's API models. "
            "Install them with `pip install 'kubeflow-trainer-api>=2.3'`."
        ) from None
    try:
        understood = TrainerV1alpha1TrainJob.from_dict(manifest)
    except ValueError as error:
        raise InvalidInput(f"Kubeflow's API models refuse the TrainJob: {' '.join(str(error).split())}") from None
    if understood is None or understood.to_dict() != manifest:  # the models drop a field that they do not know
        raise Unsupported("The installed kubeflow-trainer-api lacks some of the TrainJob's fields. Install 2.3.")
    return manifest
