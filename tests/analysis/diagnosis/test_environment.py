"""Settings and versions that differ between ranks."""

import json
import shutil

import pytest

from ddp_lab.analysis.diagnosis.environment import environment_mismatch
from ddp_lab.core.runs.evidence import Evidence, RankEvidence
from harness import FIXTURES, call


def findings_for(section, *ranks):
    return environment_mismatch(Evidence([RankEvidence(r, env={section: own}) for r, own in enumerate(ranks)]))


@pytest.mark.parametrize(
    "name",
    [
        "NCCL_ALGO",
        "NCCL_PROTO",
        "NCCL_IB_DISABLE",
        "NCCL_P2P_LEVEL",
        "NCCL_NET",
        "NCCL_BUFFSIZE",
        "NCCL_SOCKET_FAMILY",
        "GLOO_DEVICE_TRANSPORT",
        "TORCH_DISTRIBUTED_DEBUG",
        "TORCH_NCCL_BLOCKING_WAIT",
        "UCX_TLS",
        "FI_PROVIDER",
    ],
)
def test_a_setting_that_one_rank_has_is_a_finding(name):
    (finding,) = findings_for("variables", {}, {}, {name: "X"})
    assert (finding.kind, finding.cause, finding.ranks) == ("environment_mismatch", "settings", [2])
    assert finding.evidence == [f"rank 2: {name} is X", f"ranks 0, 1: {name} is unset"]


@pytest.mark.parametrize(
    "name",
    [
        "NCCL_HOSTID",
        "NCCL_SOCKET_IFNAME",
        "GLOO_SOCKET_IFNAME",
        "NCCL_IB_HCA",
        "NCCL_IB_GID_INDEX",
        "UCX_NET_DEVICES",
        "FI_TCP_IFACE",
        "FI_CXI_DEVICE_NAME",
        "NCCL_DEBUG",
        "NCCL_DEBUG_FILE",
        "NCCL_TOPO_DUMP_FILE",
        "NCCL_RAS_ADDR",
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
        "UCX_LOG_LEVEL",
        "CUDA_VISIBLE_DEVICES",
        "LOCAL_RANK",
        "MASTER_ADDR",
        "OMP_NUM_THREADS",
    ],
)
def test_what_is_a_ranks_own_is_none(name):
    assert findings_for("variables", {name: "a"}, {name: "b"}, {}) == []


def test_spelling_and_a_rank_without_a_record_are_no_difference():
    assert findings_for("variables", {"NCCL_ALGO": "Ring", "NCCL_NET": ""}, {"NCCL_ALGO": "ring"}, None) == []


def test_versions_are_compared_among_the_ranks_that_imported_the_library():
    assert findings_for("versions", {"torch": "2.11", "datasets": "3.0"}, {"torch": "2.11"}) == []
    (finding,) = findings_for("versions", {"torch": "2.11", "nccl": "2.28"}, {"torch": "2.11", "nccl": "2.27"})
    assert (finding.cause, finding.ranks, finding.message) == (
        "versions",
        [],
        "Versions differ between the ranks: nccl.",
    )


def test_it_follows_the_error_in_a_jobs_diagnosis(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_1" / "watch", tmp_path / "run")
    env = json.loads((folder / "env_rank2.json").read_text())
    env["variables"]["NCCL_ALGO"] = "Tree"
    (folder / "env_rank2.json").write_text(json.dumps(env))
    findings = json.loads(call("diagnose", folder, "--format", "json")[1])["findings"]
    assert [(f["kind"], f["ranks"]) for f in findings[:2]] == [
        ("collective_mismatch", [0]),
        ("environment_mismatch", [2]),
    ]
