import json

import pytest

from harness import call

BROKEN_BACKEND = """
from ddp_lab.distributed.backends.base import Backend

class Flaky(Backend):
    def join(self, job, place, device):
        raise OSError("the fabric is down")
"""


def test_it_tells_what_works_from_what_is_missing_and_what_is_broken(tmp_path):
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend/flaky.yaml").write_text("_target_: flaky_backend.Flaky\n")
    (tmp_path / "flaky_backend.py").write_text(BROKEN_BACKEND)
    root = tmp_path / "it's here"
    settings = (f"output_root={root}", "mpirun.program=no-mpirun", "device=cpu", "--config-dir", tmp_path)
    code, output = call("doctor", "--only", "gloo,nccl,flaky,mpirun", "--format", "json", *settings)
    answers = {answer["name"]: (answer["state"], answer["detail"]) for answer in json.loads(output)["answers"]}
    assert code == 1 and answers.keys() == {"gloo", "nccl", "flaky", "mpirun"}
    assert answers["gloo"] == ("works", "on cpu")
    assert answers["nccl"][0] == "missing" and "needs a GPU" in answers["nccl"][1]
    assert answers["flaky"][0] == "broken" and "the fabric is down" in answers["flaky"][1]
    assert answers["mpirun"][0] == "missing" and "apt install openmpi-bin" in answers["mpirun"][1]
    assert list(root.glob("doctor_*/*/*/result.json"))


def test_a_job_that_takes_too_long_is_stopped_and_nothing_is_left(tmp_path):
    code, output = call("doctor", "--only", "local", "--timeout", "0.05", f"output_root={tmp_path}")
    assert code == 0 and output.split()[:3] == ["launcher", "local", "unknown"] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--only mpirn", "Did you mean mpirun?"),
        ("cluster=nowhere", "no such option"),
        ("--timeout 0", "leaves no time"),
        ("output_root=/dev/null/runs", "cannot be written to"),
    ],
)
def test_bad_arguments_are_refused(arguments, expected):
    code, output = call("doctor", *arguments.split())
    assert code == 2 and expected in output
