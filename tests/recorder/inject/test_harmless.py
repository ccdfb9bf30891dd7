"""Watched, a job does what it does unwatched."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from ddp_lab.recorder.inject import RUN_VARIABLE
from harness import FIXTURES, WARM, Outcome, start, wait_for

HABITS = FIXTURES / "scripts" / "habits.py"


class Job:
    """habits.py, started by the lab, by hand around the lab, or as the lab's command."""

    def __init__(self, form, folder, mpirun=None, **options):
        self.folder, self.run = folder, Outcome(0, "", folder / "run")
        self.ranks = range(1 if form == "command" else 2)
        keys = ("launcher=mpirun", f"mpirun.program={mpirun}") if form == "mpirun" else ()
        words = ("watch", "hydra.run.dir=run", *keys, "--", *([sys.executable] if form == "command" else []), HABITS)
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, "start_new_session": True, **options}
        variables = [os.environ | each for each in by_hand()] if form == "by_hand" else [os.environ]
        self.processes = [start(*words, env=each, **options) for each in variables]
        self.pids = wait_for(lambda: [int((folder / f"pid{rank}").read_text()) for rank in self.ranks])

    def notes(self):
        paths = [self.folder / f"notes{rank}" for rank in self.ranks]
        return [path.read_text().split() if path.exists() else [] for path in paths]

    def lab_processes(self):
        """All that run in its folder, but for the ranks and a real launcher."""
        here = [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(self.folder))]
        return [p for p in here if p.pid not in self.pids and not p.name().startswith(("mpirun", "orte"))]

    def finish(self):
        """Let it end, and return each rank's notes once its child has done its upload."""
        (self.folder / "go").touch()
        wait_for(lambda: all("uploaded" in notes for notes in self.notes()), 30)
        return [notes[:-1] for notes in self.notes()]

    def statuses(self):
        return [process.wait(60) for process in self.processes]


def by_hand():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    return [{"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} for rank in "01"]


@pytest.fixture
def job(tmp_path):
    def begin(form, **options):
        if form == "mpirun":
            options["mpirun"] = shutil.which("mpirun.openmpi") or pytest.skip("needs Debian's openmpi-bin")
        return Job(form, tmp_path, **options)

    yield begin
    (tmp_path / "go").touch()


FORMS = ["script", "mpirun", "by_hand", "command"]


@pytest.mark.parametrize("form", FORMS)
def test_each_signal_arrives_once_and_as_itself_and_leaves_time_to_save(job, form):
    running, names = job(form), ["SIGUSR1", "SIGUSR2", "SIGINT", "SIGTERM"]
    for count, name in enumerate(names, start=1):
        for process in running.processes:
            process.send_signal(getattr(signal, name))
        wait_for(lambda count=count: all(len(notes) >= count for notes in running.notes()), 20)
    time.sleep(3)  # the lab's own ranks would have been killed by now
    assert running.finish() == [names] * len(running.ranks)


def test_a_signal_to_the_whole_group_reaches_a_command_once(job):
    running = job("command")
    for count in (1, 2):
        os.killpg(running.processes[0].pid, signal.SIGINT)
        wait_for(lambda count=count: len(running.notes()[0]) >= count, 20)
        time.sleep(0.6)
    assert (running.finish(), running.statuses()) == ([["SIGINT"] * 2], [0])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("form", FORMS)
def test_a_job_needs_no_process_of_the_lab(job, form, number):
    running = job(form)
    victims = running.lab_processes()
    assert victims
    try:
        for process in victims:
            process.send_signal(number)
        time.sleep(1)
        assert running.finish() == [[]] * len(running.ranks)
    finally:
        for process in victims:
            if process.is_running():
                process.kill()


@pytest.mark.parametrize("form", ["script", "by_hand"])
def test_a_job_passes_without_its_agents(job, form):
    running = job(form)
    for process in running.lab_processes():
        if process.cwd() == str(running.run.path):
            process.kill()
    running.finish()
    assert set(running.statuses()) == {0} and wait_for(lambda: running.run.result, 20)["status"] == "passed"


@pytest.mark.parametrize("form", ["script", "by_hand"])
def test_a_job_outlives_its_folder(job, form):
    running = job(form)
    time.sleep(3)  # for a look at the ranks, without which the job cannot pass
    shutil.rmtree(running.run.path, ignore_errors=True)
    time.sleep(1)
    assert (running.finish(), set(running.statuses()), running.run.path.exists()) == ([[], []], {0}, False)


def test_a_folder_that_is_renamed_gets_the_result_and_one_in_its_place_nothing(job, tmp_path):
    with open("/dev/full", "w") as full:
        running = job("script", stderr=full)
    running.run.path.rename(tmp_path / "moved")
    running.run.path.mkdir()
    assert (running.finish(), running.statuses(), os.listdir(running.run.path)) == ([[], []], [0], [])
    assert Outcome(0, "", tmp_path / "moved").result["status"] == "passed"


def test_a_rank_that_is_killed_ends_the_job_only_where_the_lab_is_its_launcher(job, tmp_path):
    running = job("by_hand")
    os.kill(running.pids[1], signal.SIGKILL)
    first = wait_for(lambda: running.run.result, 20)["findings"][0]
    time.sleep(1.5)
    assert (first["ranks"], "SIGKILL" in first["message"], running.notes()) == ([1], True, [[], []])
    assert psutil.Process(running.pids[0]).status() != "zombie"

    (tmp_path / "ours").mkdir()
    ours = Job("script", tmp_path / "ours")
    os.kill(ours.pids[1], signal.SIGKILL)
    wait_for(lambda: ours.notes()[0] == ["SIGTERM"], 20)
    (ours.folder / "go").touch()
    assert (ours.statuses(), ours.run.first_finding("kind", "ranks")) == ([1], ("crash", [1]))


@pytest.mark.parametrize("form", ["by_hand", "command"])
def test_the_environment_is_the_unwatched_ones_but_for_two_variables(form, tmp_path):
    """NCCL's settings are chosen in init_process_group, so this looks after that, as one of two nodes would."""
    (tmp_path / "show.py").write_text(
        "import json, os, torch\n"
        "torch.cuda.device_count, torch.distributed.is_nccl_available = lambda: 1, lambda: True\n"
        "try:\n    torch.distributed.init_process_group('nccl', init_method='none://')\nexcept Exception:\n    pass\n"
        "print(json.dumps(dict(os.environ)))\n"
    )
    given = os.environ | by_hand()[0] | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    options = {"env": given, "cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    bare = subprocess.Popen([sys.executable, "show.py"], **options)
    command = [sys.executable, "show.py"] if form == "command" else ["show.py"]
    watched = start("watch", "--", *command, **options)
    before, after = (json.loads(process.stdout.readline()) for process in (bare, watched))
    assert {name for name in before | after if before.get(name) != after.get(name)} == {"PYTHONPATH", RUN_VARIABLE}
    watched.wait(60)


def test_the_lab_gives_up_on_a_rank_that_never_starts_even_without_its_folder(tmp_path):
    (tmp_path / "tidy.py").write_text("import shutil\nshutil.rmtree('run')\n")
    options = {"env": os.environ | by_hand()[0], "cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    watched = start("watch", "hydra.run.dir=run", "--", "tidy.py", **options)
    output = watched.communicate(timeout=60)[0]  # which returns once the supervisor has closed the pipe
    assert "FAILED" in output and "checked: nothing; not checked: the whole job" in output


def test_a_rank_that_has_raised_may_still_save_and_a_helper_may_form_a_group(lab, tmp_path):
    outcome = lab("watch", *WARM, "--", FIXTURES / "scripts" / "last_rites.py", tmp_path)
    assert (outcome.result["world_size"], *outcome.first_finding("kind", "ranks")) == (2, "crash", [0])
    assert sorted(path.name for path in tmp_path.glob("saved*")) == ["saved_at_exit", "saved_by_0", "saved_by_1"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("try:\n    sys.exit(2)\nexcept SystemExit:\n    pass", "passed"), ("raise SystemExit(3)", "failed")],
)
def test_under_the_users_launcher_the_status_is_the_one_that_the_script_really_ends_with(tmp_path, ending, status):
    (tmp_path / "ends.py").write_text(f"import sys, torch\n{ending}\n")
    alone = os.environ | by_hand()[0] | {"WORLD_SIZE": "1"}
    run = Outcome(0, "", tmp_path / "run").ended(
        start("watch", "hydra.run.dir=run", "--", "ends.py", cwd=tmp_path, env=alone)
    )
    assert run.result["status"] == status
