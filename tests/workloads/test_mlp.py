import torch


def test_it_learns(lab):
    outcome = lab("workload=mlp", "steps=60").passed()
    losses = [step["loss"] for step in outcome.steps()]
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])


def test_powersgd_takes_up_a_layer_again_that_no_rank_used(lab):
    """With this seed no rank takes the detour at step 2, which is the first compressed one, and some do at step 3."""
    unused = ("workload.add_unused=true", "find_unused_parameters=true", "warmup_steps=0", "steps=4")
    outcome = lab("workload=mlp", *unused, "comm_hook=powersgd", "checkpoint_every=1").passed()
    before, after = (
        torch.load(outcome.path / f"checkpoints/step_0000000{step}/state.pt")["optimizer"]["state"][8]["exp_avg_sq"]
        for step in (3, 4)
    )
    assert (after > before).any()  # a gradient of zero would only let it decay


def test_the_conformance_matrix_tells_passed_from_unsupported(lab):
    corner = ("grad_accum=3", "workload.add_unused=true", "gradient_as_bucket_view=true", "precision=fp16_mixed")
    sweep = lab("experiment=ddp_conformance", *corner, "comm_hook=fp16,bf16", "-m").passed()
    rows = [
        line.split() for line in sweep.output.splitlines() if line.startswith(("fp16 ", "bf16 ", "true ", "false "))
    ]
    assert {frozenset(row) for row in rows} == {
        frozenset((static, *cell))
        for static in ("false", "true")
        for cell in (("bf16", "unsupported"), ("fp16", "passed"))
    }
