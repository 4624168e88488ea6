"""Runs inside the frozen agent, before anything else. In an unpacked tar, most of Baton is still compressed."""

import sys
from pathlib import Path

_words = [word for word in sys.argv[1:] if not word.startswith("-")]
_unpacked = (Path(sys.executable).resolve().parent.parent / "payload").is_dir()
if _unpacked and _words and _words[0] not in ("install", "uninstall"):
    sys.exit("Error: This copy of Baton can only install itself. Run `baton install`, then the command that it prints.")
