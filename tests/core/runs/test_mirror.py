import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_lab.core.runs import mirror
from ddp_lab.core.runs.folder import RankFiles

NAMES = ("log_rank1.txt", "journal/rank1.7.0.jsonl", "journal/rank1.7.paused", "report_rank1.json")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.none() | st.integers(0, 3 * 2**18), st.booleans()), max_size=8))
def test_the_copy_follows_every_change(edits):
    with tempfile.TemporaryDirectory() as node, tempfile.TemporaryDirectory() as home:
        (Path(node) / "journal").mkdir()
        (Path(node) / "log_rank11.txt").write_text("another rank's")
        changes, sizes = mirror.Changes(RankFiles(Path(node), 1)), set()
        for number, (name, size, then_send) in enumerate([*edits, (NAMES[0], 1, True)]):
            grows = name in NAMES[:2]
            if size is None and not grows:
                (Path(node) / name).unlink(missing_ok=True)
            elif size is not None and size not in sizes:  # a rewrite within one tick of the clock shows by its size
                sizes.add(size)
                with (Path(node) / name).open("ab" if grows else "wb") as file:
                    file.write(bytes([number]) * size)
            for piece in changes.pieces() if then_send else ():
                mirror.apply_piece(RankFiles(Path(home), 1), piece)
        assert contents(Path(home)) | {"log_rank11.txt": b"another rank's"} == contents(Path(node))


@pytest.mark.parametrize("name", ["job.json", "log_rank2.txt", "../log_rank1.txt", "/tmp/log_rank1.txt", "a/rank1.x"])
def test_a_rank_writes_its_own_files_only(tmp_path, name):
    with pytest.raises(ValueError, match="no file of rank 1"):
        mirror.apply_piece(RankFiles(tmp_path, 1), mirror.Piece(name, 0, True, b"x"))


def test_a_node_never_writes_into_an_older_run(tmp_path):
    first, again, second = (mirror.node_folder(tmp_path / "run", run_id, {}) for run_id in ("aaa", "aaa", "bbb"))
    assert (first.path.name, again.path.name, second.path.name) == ("run", "run", "run-bbb")
