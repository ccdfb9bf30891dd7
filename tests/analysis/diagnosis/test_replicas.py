"""Which ranks count as replicas where no DDP wrapper says so."""

import pytest

from harness import FIXTURES, WARM


def errors(lab, variant):
    outcome = lab("watch", *WARM, "world_size=4", "--", FIXTURES / "scripts" / "by_hand.py", variant)
    return [finding for finding in outcome.result["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("variant", ["split", "divided"])
def test_shards_are_no_replicas(lab, variant):
    assert errors(lab, variant) == []


def test_a_shard_is_compared_within_the_group_that_reduces_it(lab):
    (finding,) = errors(lab, "drifts")
    assert (finding["kind"], finding["step"]) == ("replica_divergence", 2) and "parameter 1 [6]" in finding["message"]
    assert [line.partition(":")[0] for line in sorted(finding["evidence"])] == ["rank 1", "rank 3"]


def test_parameters_that_were_left_out_of_the_reduction_are_still_found(lab):
    (finding,) = errors(lab, "forgotten")
    assert (finding["kind"], finding["cause"], finding["step"]) == ("replica_divergence", "no_bucket", 0)
