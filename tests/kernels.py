"""Where the tests keep compiled kernels."""

import os
import tempfile
from pathlib import Path

# A kernel's name covers its sources and the processor, so runs and checkouts can share the folder.
KERNELS = Path(tempfile.gettempdir()) / f"baton-test-kernels-{os.getuid()}"
