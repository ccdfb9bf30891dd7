"""What Kubeflow Trainer's schema and admission webhook demand of a TrainJob, beyond its Python models.

The rules are those of pkg/apis/trainer/v1alpha1/trainjob_types.go and of the jobset, torch and mpi plugins in
pkg/runtime/framework/plugins. The runtimes are those of manifests/base/runtimes.
"""

import re

_RUNTIMES = {  # the containers of each replicated job
    "torch-distributed": {"node": {"node"}},
    "deepspeed-distributed": {"launcher": {"node"}, "node": {"node"}},
}
_RESERVED = re.compile(
    "PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT)"
    "|OMPI_MCA_(orte_default_hostfile|orte_keep_fqdn_hostnames|orte_set_default_slots|plm_rsh_args)"
)
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def objections(manifest):
    return [objection for objection, holds in _rules(manifest) if not holds]


def _rules(manifest):
    name, spec = manifest["metadata"]["name"], manifest["spec"]
    runtime, trainer = _RUNTIMES[spec["runtimeRef"]["name"]], spec["trainer"]
    variables = [variable["name"] for variable in trainer["env"]]
    yield "the name is no RFC 1035 label", re.fullmatch(f"(?=[a-z]){_LABEL}", name)
    pod_names = [f"{name}-{job}-0-{trainer['numNodes'] - 1}-abcde" for job in runtime]
    yield "pod names pass 63 characters", max(map(len, pod_names)) <= 63
    yield "a variable is reserved", not any(map(_RESERVED.fullmatch, variables))
    yield "a variable is set twice", len(set(variables)) == len(variables)
    yield "a list has more than 128 items", max(len(variables), len(trainer["command"])) <= 128
    for patch in spec["runtimePatches"]:
        path = rf"{_LABEL}(\.{_LABEL})*/[A-Za-z0-9/\-._~%!$&'()*+,;=:]+"
        yield "the manager is no domain-prefixed path", re.fullmatch(path, patch["manager"])
        for job in patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]:
            yield "the runtime has no such job", job["name"] in runtime
            if job["name"] in runtime:
                yield from _rules_of_a_pod(job["template"]["spec"]["template"]["spec"], runtime[job["name"]])


def _rules_of_a_pod(pod, containers):
    volumes = {volume["name"] for volume in pod["volumes"]}
    for container in pod["containers"]:
        yield "the runtime has no such container", container["name"] in containers
        yield "the node container has variables in a patch", not (container["name"] == "node" and container.get("env"))
        paths = {mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in volumes}
        yield "mounts share a path or lack a volume", len(paths) == len(container["volumeMounts"])
