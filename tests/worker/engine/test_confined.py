import json
import subprocess
import sys

from baton_worker.engine import confined

# glibc maps the whole of a host's locale archive into each process, and Red Hat's has over 200 MB.
WITH_A_LARGE_MAPPING = f"""
import mmap, runpy
archive = mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE, mmap.PROT_READ)
runpy.run_module({confined.__name__!r}, run_name="__main__")
"""


def test_what_the_host_maps_into_the_child_does_not_count_against_a_job():
    question = json.dumps(["rendering", "{{ 'x' | center(10 ** 7) | length }}", {}])
    answer = subprocess.check_output([sys.executable, "-c", WITH_A_LARGE_MAPPING], input=f"{question}\n", text=True)
    assert json.loads(answer) == [True, "10000000"]
