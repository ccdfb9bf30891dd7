import os
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.runs import journal
from ddp_lab.core.runs.events import Done, Issue, Joined, StepEnd
from ddp_lab.core.runs.journal import JournalFiles, JournalWriter, form_of, list_journals, read_journal
from harness import SPECIMENS, start


def read(folder, window_bytes=2**30):
    ((files, segments),) = list_journals(folder).items()
    return read_journal(files, segments, window_bytes)


@given(st.text() | st.just("%d%"), st.none() | st.text(), st.none() | st.integers(1, 2**32))
def test_the_records_that_are_formatted_by_hand_read_back(tmp_path_factory, text, where, fingerprint):
    folder = tmp_path_factory.mktemp("run")
    writer = JournalWriter(JournalFiles(folder, 0, 1))
    form, before = form_of(text, "send", "3x4", "int8", text, "", where, where), time.time()
    step = StepEnd(2.5, 5, 1.25, 2, 3, 4, 5, 6, 7, 8.5, 1, where, 9, fingerprint, where)
    assert [writer.issue(form, 5), writer.issue(form, 5)] == [1, 2]
    _, issue = read(folder).all(Issue)  # at once
    assert issue == Issue(issue.time, text, 2, "send", "3x4", "int8", text, "", 5, where, where)
    writer.done(form, 1, None)
    writer.done(form, 2, -12.625)
    writer.step(step)
    first, second = read(folder).all(Done)
    assert (first[1:], second[1:], read(folder).all(StepEnd)) == ((text, 1, None), (text, 2, -12.625), [step])
    assert before - 1e-6 <= issue.time <= first.time <= time.time() + 1e-6


def test_a_journal_is_bounded_and_keeps_its_facts_and_its_end(tmp_path, monkeypatch):
    assert journal.SEGMENT_BYTES * journal.SEGMENTS + journal.FACT_BYTES < 60 * 2**20
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 4096)
    writer = JournalWriter(JournalFiles(tmp_path, 0, 1))
    writer.fact(Joined(1.0))
    for seq in range(5000):
        writer.event(Done(1.0, "0", seq, None))
    assert sum(path.stat().st_size for path in (tmp_path / "journal").iterdir()) < 4200 * journal.SEGMENTS
    for window_bytes in (100, 5000, 2**30):
        found = read(tmp_path, window_bytes)
        seqs = [done.seq for done in found.all(Done)]
        assert seqs == list(range(seqs[0], 5000)) and found.all(Joined) and not found.whole


def test_a_writer_that_cannot_write_warns_once_and_never_raises(tmp_path, capfd):
    files = JournalFiles(tmp_path, 3, 1)
    files.heartbeat.parent.mkdir()
    files.path("0.jsonl").symlink_to("/dev/full")
    writer = JournalWriter(files)
    for seq in range(3):
        writer.event(Done(1.0, "0", seq, None))
    assert writer.broken and capfd.readouterr().err.count("rank 3 stops recording") == 1


def test_training_goes_on_when_the_disk_fills_up(tmp_path):
    namespace = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    mount = f"mount -t tmpfs -o size=200k none {tmp_path}"
    if subprocess.run([*namespace, "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    arguments = (
        *SPECIMENS,
        "workload=specimen",
        "device=cpu",
        "steps=500",
        "hang_timeout_s=2",
        f"output_root={tmp_path}",
    )
    process = start(*arguments, prefix=[*namespace, "sh", "-c", f'{mount} && exec "$@"', "sh"])
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert "The recorder stopped early on ranks 0, 1" in output and "Traceback" not in output
