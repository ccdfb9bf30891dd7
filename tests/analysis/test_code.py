"""Runs of different code are no repeats of one another."""

import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from ddp_lab.analysis.compare.comparison import Question, compare
from ddp_lab.analysis.compare.remarks import cautions, notes
from ddp_lab.core.runs.folder import RunFolder
from ddp_lab.core.runs.git_state import read_git_state, record_git_state
from ddp_lab.core.source_hashes import describe_code, describe_command
from harness import TINY_REDUCER, call
from made_up_runs import around, write_repeats, write_run

SCRIPT = """
import numpy, torch.distributed as dist
import model
dist.init_process_group("gloo")
open("log.txt", "a").write("output of the run")
dist.destroy_process_group()
"""


def git(tree, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    return subprocess.check_output(["git", "-C", tree, *identity, *arguments], text=True).strip()


@pytest.fixture
def tree(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    for name, text in {"train.py": SCRIPT, "model.py": "WIDTH = 1", "unused.py": ""}.items():
        (tree / name).write_text(text)
    git(tree, "init", "-q")
    git(tree, "add", ".")
    git(tree, "commit", "-qm", "First")
    return tree


def code(script="a", **modules):
    return {"code": {"script_sha256": script, "modules": modules}}


def sizes(*folders):
    return [len(entry.group.runs) for entry in compare(Question(folders)).entries]


def test_only_an_edit_of_what_a_watched_script_imports_makes_another_group(lab, tree, monkeypatch):
    monkeypatch.chdir(tree)
    first_commit = git(tree, "rev-parse", "HEAD")

    def run():
        return lab("watch", "world_size=1", "--", "train.py").passed()

    runs = [run()]
    (tree / "unused.py").write_text("# not imported")
    git(tree, "commit", "-qam", "Second")
    runs.append(run())
    (tree / "model.py").write_text("WIDTH = 22")
    runs.append(run())

    env = runs[0].json("env_rank0.json")
    assert env["code"]["script_sha256"] == hashlib.sha256(SCRIPT.encode()).hexdigest()
    assert "model" in env["code"]["modules"] and "numpy" not in env["code"]["modules"] and "numpy" in env["versions"]
    states = [run.json("git_rank0.json") for run in runs]
    assert [(s["commit"] == first_commit, s["dirty"]) for s in states] == [(True, False), (False, False), (False, True)]
    comparison = compare(Question([run.path for run in runs]))
    assert [len(entry.group.runs) for entry in comparison.entries] == [2, 1]
    assert any("averaged together, but differ in git_commit" in text for text in cautions(comparison))
    assert any(note.endswith("the code differs from the baseline's in model.") for note in notes(comparison))


def test_a_workload_of_the_lab_records_its_modules_and_no_script(lab):
    recorded = lab(*TINY_REDUCER, "steps=1").passed().json("env_rank0.json")["code"]
    assert recorded["script"] is None and any(name.endswith("workloads.reducer") for name in recorded["modules"])


@pytest.mark.parametrize(
    ("envs", "expected"),
    [
        ([code("a"), code("b"), code("a")], [2, 1]),
        ([code(model="1"), code(model="2"), code(model="3")], [1, 1, 1]),
        ([code(model="1"), code(model="1", imported_later="1")], [2]),
        ([{}, code("a"), {}, code("b")], [2, 1, 1]),  # a release that recorded no code
        ([{"code": 3}, {"code": {"modules": []}}], [1, 1]),
    ],
)
def test_which_runs_are_repeats(tmp_path, envs, expected):
    for number, env in enumerate(envs):
        write_run(tmp_path / str(number), 100 + number, env=env)
    groups = [entry.group for entry in compare(Question([tmp_path])).entries]
    assert [len(group.runs) for group in groups] == expected
    assert len({group.label for group in groups}) == len(groups)


def test_a_run_that_died_before_it_described_itself_stays_with_its_repeats(tmp_path):
    (write_run(tmp_path / "0", result={"status": "failed"}) / "env_rank0.json").unlink()
    assert sizes(write_repeats(tmp_path, around(100), env=code())) == [6]


@pytest.mark.parametrize("before", [{}, code("old")])
def test_the_gate_matches_groups_across_a_change_of_code(tmp_path, before):
    for cap, slowdown in ((1, 1.0), (25, 1.5)):
        write_repeats(tmp_path / "before", around(cap), job={"bucket_cap_mb": cap}, env=before)
        write_repeats(tmp_path / "after", around(cap * slowdown), job={"bucket_cap_mb": cap}, env=code("new"))
    status, output = call("compare", tmp_path / "after", "--baseline", tmp_path / "before", "--gate", 5)
    assert status == 1 and "after: bucket_cap_mb=25: time_per_sample_ms rose by 50.0%" in output
    assert ("differs from the baseline's in the script" if before else "unrecorded") in output


def test_the_commit_is_that_of_the_scripts_checkout_when_the_job_began(tree, tmp_path):
    def state(name, script):
        env = {"code": {"script": str(script), "working_directory": str(tmp_path)}}
        record_git_state(folder := RunFolder(write_run(tmp_path / name, env=env)))
        return read_git_state(folder)

    (tree / "new.py").touch()
    clean = {"commit": git(tree, "rev-parse", "HEAD"), "dirty": False}
    assert (state("tracked", tree / "train.py"), state("untracked", tree / "new.py")["dirty"]) == (clean, True)
    assert state("unseen", tmp_path / "of another host" / "train.py") == {"commit": None, "dirty": None}
    (tree / "train.py").write_text("edited")
    record_git_state(folder := RunFolder(tmp_path / "tracked"))
    assert read_git_state(folder) == clean


def test_describing_the_code_imports_nothing_and_keeps_the_first_hash(tmp_path, monkeypatch):
    (file := tmp_path / "deferred.py").write_text("raise SystemExit")
    spec = importlib.util.spec_from_file_location("deferred", file)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deferred", module)
        patch.setitem(sys.modules, "blocked", None)
        first = json.dumps(describe_code())
        file.write_text("edited after the import")
        assert '"deferred"' in first and json.dumps(describe_code()) == first


def test_a_commands_shell_script_and_its_ranks_tell_runs_apart(lab, tree):
    (script := tree / "run.sh").write_text(f"#!/bin/sh\ncd {tree}\n{sys.executable} one.py\n")
    script.chmod(0o755)
    (tree / "one.py").write_text(SCRIPT.replace('"gloo"', '"gloo", store=dist.HashStore(), rank=0, world_size=1'))
    forms = [[str(script)], ["bash", str(script)], ["bash", "-c", f"true; {script} x"]]
    before = [describe_command(words, None) for words in forms]
    first = lab("watch", "--", script).passed().path
    again, edited, wider = (shutil.copytree(first, tree / name) for name in ("again", "edited", "wider"))
    script.write_text(script.read_text() + "# edited\n")
    after = [describe_command(words, None) for words in forms]
    assert all(old["run.sh"] != new["run.sh"] for old, new in zip(before, after, strict=True))
    (edited / "command.json").write_text(json.dumps(after[0]))
    result = wider / "result.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"world_size": 2}))
    assert (sizes(first, again), sizes(first, edited), sizes(first, wider)) == ([2], [1, 1], [1, 1])
