import io
import sys

from baton_agent.cli import progress as module
from baton_agent.cli.progress import showing_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_a_line_for_each_stage_and_then_only_now_and_then(capsys, monkeypatch):
    with showing_progress() as progress:
        progress("Inspecting \x1b[2J", 0, 0)
        for done in range(1000):
            progress("Storing", done, 2000)
        monkeypatch.setattr(module, "LINE_INTERVAL_S", 0)
        progress("Storing", 1000, 2000)
    assert tuple(capsys.readouterr()) == ("", "Inspecting \\x1b[2J\nStoring: 0% of 2 kB\nStoring: 50% of 2 kB\n")


def test_a_terminal_gets_a_bar_whose_label_stays_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with showing_progress(in_bytes=False) as progress:
        progress("Waiting", 0, 0)
        progress("Loading [/bold]", 1, 4)
    assert "Loading [/bold]" in terminal.getvalue() and "25%" in terminal.getvalue()
