import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gguf_models import smol_gguf

POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.skipif(not POLICY.exists() or "[madvise]" not in POLICY.read_text(), reason="the kernel needs no asking")
def test_huge_pages_are_asked_for_the_weights_and_the_cache():
    program = (
        "import pathlib, sys; from tests.parity.fast_models import load_slice;"
        "loaded = load_slice(pathlib.Path(sys.argv[1]), range(1, 11), 30, cache_tokens=8192);"
        "print(open('/proc/self/smaps').read())"
    )
    maps = subprocess.check_output([sys.executable, "-c", program, smol_gguf()], text=True)
    asked_kib = sum(
        int(kib) for kib, flags in re.findall(r"\nRss: *(\d+).*?VmFlags:([^\n]*)", maps, re.DOTALL) if "hg" in flags
    )
    weights_mib, cache_mib = 35, 60
    assert asked_kib > 1024 * (weights_mib + cache_mib)
