import contextlib
import os

import pytest

from ddp_lab.cli.terminal import Terminal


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
