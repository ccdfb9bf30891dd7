import contextlib
import os
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from ddp_lab.cli.main import COMMANDS, main
from ddp_lab.cli.table_layout import Column, lay_out
from ddp_lab.cli.terminal import Terminal
from harness import call
from made_up_runs import around, write_repeats


def test_users_text_cannot_steer_the_terminal(capsys):
    terminal, text = Terminal(), "[red]a\x1b[2J\x9bb\nc"
    terminal.line(text)
    terminal.records("title", [{"column": text}])
    terminal.pairs([("name", text)])
    output = capsys.readouterr().out
    assert output.count("[red]a\ufffd[2J\ufffdb") == 3 and "\x1b" not in output


@pytest.mark.parametrize("under_open_mpi", [False, True])
def test_open_mpis_pseudo_terminal_gets_plain_lines(monkeypatch, under_open_mpi):
    monkeypatch.setenv("TERM", "xterm")
    if under_open_mpi:
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    reading, writing = os.openpty()
    with open(reading, "rb", buffering=0) as screen, open(writing, "w") as tty, contextlib.redirect_stdout(tty):
        Terminal().line("PASSED", "bold")
        assert screen.read(100).startswith(b"PASSED") == under_open_mpi


TEXTS = st.text("ab_=, 一\n", max_size=60)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS, st.booleans()), min_size=1, max_size=12), st.integers(40, 120))
def test_a_table_fits_its_width_and_loses_nothing(columns, width):
    lines = lay_out([Column(heading, cells, is_numeric) for heading, *cells, is_numeric in columns], width)
    assert max(map(cell_len, lines)) <= width
    wanted = Counter("".join("".join(text for column in columns for text in column[:3]).split()))
    assert not wanted - Counter("".join(lines))


def test_a_wide_table_splits_and_repeats_its_first_column():
    columns = [Column("run", ["a"], False), *(Column(f"m{n}", ["1234567890"], True) for n in range(5))]
    rows = [line.split() for line in lay_out(columns, 40) if line.startswith("run")]
    assert rows == [["run", "m0", "m1", "m2"], ["run", "m3", "m4"]]


def test_a_comparison_fits_80_columns_with_throughput_beside_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for size in (2, 4):
        metrics = {"memory_peak_mib": 4000 / size, "model_state_mib": 3000 / size, "loss_mean": -4919}
        job = {"world_size": size, "bucket_cap_mb": size, "grad_accum": size, "hang_timeout_s": size}
        write_repeats(tmp_path, around(100), job=job, metrics=metrics)
    tables = call("compare", tmp_path)[1].partition("Intervals have")[0]
    assert max(map(len, tables.splitlines())) <= 80 and "4,919" not in tables
    assert re.search(r" 20 +2,?000 +1,?500\n", tables)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help_within_80_columns(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"usage: ddp-lab {command} ") and max(map(len, text.splitlines())) <= 80
