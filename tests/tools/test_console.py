import os
import pty
import sys

from opwright.tools import console
from tests.support import python


def test_progress_shows_on_a_terminal_with_names_as_plain_text(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with console.working("Running [red]\x1b]0;title"):
            pass
        print("the end", file=stream, flush=True)
        shown = ""
        while "the end" not in shown:  # a terminal hands over what was written in its own time
            shown += os.read(screen, 4096).decode()
    os.close(screen)
    assert r"Running [red]\x1b]0;title" in shown


def test_progress_stays_out_of_a_pipe(capfd):
    with console.working("Running"):
        pass
    assert capfd.readouterr() == ("", "")


def test_a_name_that_the_locale_lacks_is_escaped():
    script = """import sys; from opwright.tools import cli, console
cli.application = lambda: lambda **_: console.print_text("\\u6a21")
cli.main()"""
    assert python(script, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout == "\\u6a21\n"
