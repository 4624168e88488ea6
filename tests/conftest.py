"""What makes the whole suite quick."""

import os
import sys

# The tests start hundreds of programs. Many images forbid bytecode, and each would then compile all its libraries.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
