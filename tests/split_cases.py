"""What the diagnosis must say of fixtures/scripts/split.py, on gloo and on NCCL."""

from typing import NamedTuple

from harness import FIXTURES


class Case(NamedTuple):
    world_size: int
    global_batch: int
    kind: str | None = None
    ranks: tuple[int, ...] = ()
    says: str = ""


CASES = {
    "fsdp repeats": Case(3, 12, "collective_mismatch", (1,), "ran more forward passes"),
    "fsdp nan": Case(2, 8, "non_finite", (1,), "reached the weights: norm.weight"),
    "fsdp slow": Case(2, 8, "straggler", (1,), "slower compute on the same amount of data"),
    "fsdp1 duplicates": Case(2, 8, "duplicate_data"),
    "hybrid1": Case(4, 16),
    "hybrid1 seeds": Case(4, 16, "replica_divergence", (), "since the start"),
    "unsharded1 seeds": Case(2, 8, "replica_divergence", (), "since the start"),
    "hsdp skips": Case(4, 16, "collective_mismatch", (1,), "Rank 1 skipped `layers.2`"),
    "hsdp seeds": Case(4, 16, "replica_divergence", (), "since the start"),
    "own_shards batches": Case(2, 4, "replica_divergence", (), "(norm."),
    "own_exchange": Case(2, 4),
    "tensor nan": Case(2, 4, "non_finite", (1,), "in its loss at step 3"),
    "fsdp_and_tensor": Case(4, 8),
    "by_hand duplicates": Case(2, 8, "duplicate_data"),
    "pipeline": Case(3, 4),
    "pipeline slow": Case(2, 4, "straggler", (1,), "a pipeline stage"),
    "zero skips": Case(2, 16, "collective_mismatch", (), "Rank 1 skipped `layers.2.0` of model 3"),
}


def check(lab, name, *options):
    case, script = CASES[name], FIXTURES / "scripts" / "split.py"
    outcome = lab("watch", *options, f"world_size={case.world_size}", "--", script, *name.split())
    result = outcome.result
    findings = [finding for finding in result["findings"] if finding["kind"] != "oversubscribed"]
    expected = [(case.kind, case.ranks)] if case.kind else []
    assert [(finding["kind"], tuple(finding["ranks"])) for finding in findings] == expected, outcome.output
    assert all(case.says in finding["message"] for finding in findings), findings
    assert (result["metrics"]["global_batch_samples"], result["notes"]) == (case.global_batch, [])
    return outcome
