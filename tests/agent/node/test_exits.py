import signal
import subprocess
import sys

import pytest

from baton_agent.node.exits import describe


@pytest.mark.parametrize(
    ("returncode", "out_of_memory", "words"),
    [
        (3, True, "exited with status 3"),
        (-signal.SIGKILL, True, "was killed by SIGKILL (out of memory"),
        (-signal.SIGKILL, False, "was killed by SIGKILL (another program"),
        (-signal.SIGILL, True, "was killed by SIGILL (an illegal instruction"),
        (-signal.SIGHUP, False, "was killed by SIGHUP"),
        (-40, False, "was killed by signal 40"),
    ],
)
def test_an_exit_is_told_in_words(returncode, out_of_memory, words):
    assert describe(returncode, out_of_memory=out_of_memory).startswith(words)


def test_reading_a_mapped_file_that_was_truncated_is_told_as_such(tmp_path):
    program = "import mmap; f = open('w', 'wb+'); f.truncate(9999); m = mmap.mmap(f.fileno(), 0); f.truncate(0); m[0]"
    returncode = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode
    assert "a mapped file was cut short" in describe(returncode, out_of_memory=False)
