def test_it_learns(lab):
    outcome = lab("workload=mlp", "steps=60").passed()
    losses = [step["loss"] for step in outcome.steps()]
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])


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
