import json

import pytest

from harness import FIXTURES, SPECIMENS, TINY_REDUCER, WARM, Outcome, call

QUICK = (*TINY_REDUCER, "steps=2", "warmup_steps=1", "verify=false", "repeat=auto", "-m")


def test_a_sweep_takes_turns_until_its_verdict_and_can_be_continued(lab):
    job = (*QUICK, "workload.backward_delay_ms=40,0", "device=cpu")
    sweep = lab(*job, "repeat_max_rounds=2").passed()
    assert "Round 2" in sweep.output and sweep.output.splitlines()[-1].startswith("Undecided after 2 rounds")
    sweep = Outcome(*call(*job, f"hydra.sweep.dir={sweep.path}", "skip_finished=true"), sweep.path).passed()
    jobs = [run.json("job.json") for run in sweep.jobs]
    turns = [(job["repeat"], job["workload"]["backward_delay_ms"]) for job in jobs]
    assert turns[:6] == [(0, 40), (0, 0), (1, 0), (1, 40), (2, 40), (2, 0)] and 10 <= len(jobs) < 60
    assert sweep.output.count("Skipped") == 4 and "PASSED" not in sweep.output
    later = json.loads(call("compare", sweep.path, "--format", "json")[1])
    assert later["answer"] == sweep.output.splitlines()[-1]
    assert later["answer"].startswith("Use workload.backward_delay_ms=0: ")


def test_a_setting_that_fails_drops_out_and_the_time_ends_the_rest(lab):
    job = (*SPECIMENS, "workload=specimen", "steps=2", "repeat=auto", "-m")
    sweep = lab(*job, "workload.flaw=none,exception")
    assert (sweep.code, len(sweep.jobs)) == (1, 2) and "the specimen broke" in sweep.output
    assert len(lab(*job, "seed=1,2", "repeat_max_s=0.01").passed().jobs) == 2


def test_without_repeats_a_sweep_names_the_override_that_gives_a_verdict(lab):
    last = lab(*QUICK[:-2], "bucket_cap_mb=25,100", "-m").passed().output.splitlines()[-1]
    assert last.startswith("In one run each, bucket_cap_mb=100 had ") and last.endswith("add repeat=auto.")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "Give a key several values, and add -m"),
        ("-m", "this sweep has 1"),
        ("seed=1,2 launcher=kubeflow kubeflow.volume_claim=runs -m", "only writes the jobs"),
    ],
)
def test_what_cannot_be_repeated_to_a_verdict_is_refused(lab, overrides, expected):
    outcome = lab("repeat=auto", *overrides.split())
    assert outcome.code == 2 and expected in outcome.output and not outcome.path.exists()


def test_a_scripts_arguments_are_raced_and_name_its_settings(lab):
    script = FIXTURES / "scripts" / "two_wrappers.py"
    sweep = lab("watch", *WARM, "+args.n=a,b", "repeat=auto", "repeat_max_rounds=2", "-m", "--", script, "{n}").passed()
    assert [job.json("job.json")["args"]["n"] for job in sweep.jobs] == ["a", "b", "b", "a"]
    assert "Undecided after 2 rounds: args.n=a and args.n=b" in sweep.output
