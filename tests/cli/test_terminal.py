from ddp_lab.cli.terminal import Terminal


def test_users_text_cannot_steer_the_terminal(capsys):
    terminal, text = Terminal(), "[red]a\x1b[2J\x9bb\nc"
    terminal.line(text)
    terminal.records("title", [{"column": text}])
    terminal.pairs([("name", text)])
    output = capsys.readouterr().out
    assert output.count("[red]a\ufffd[2J\ufffdb") == 3 and "\x1b" not in output
