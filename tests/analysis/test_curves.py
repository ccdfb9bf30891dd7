import math

import pytest

from ddp_lab.analysis.curves import loss_curve
from ddp_lab.analysis.runs import read_runs
from made_up_runs import write_run


def test_a_scripts_loss_is_the_mean_of_the_ranks_that_have_one(tmp_path):
    (run,) = read_runs([write_run(tmp_path / "run")])[0]
    run.config["workload"] = "script"
    losses = [(', "loss": 1', ', "loss": 2', ', "loss": 3'), (', "loss": 3', "", ', "loss": null'), ("", "", "")]
    for rank, own in enumerate(losses):
        lines = (f'{{"step": {step}, "step_time_ms": 1{loss}}}\n' for step, loss in enumerate(own))
        run.folder.rank(rank).steps.write_text("".join(lines))
    assert loss_curve(run) == pytest.approx({0: 2, 1: 2, 2: math.nan}, nan_ok=True)
