import subprocess

import pytest

from baton_agent.errors import BatonError
from baton_agent.installation.host import check_glibc, check_host, check_processor
from tests.agent.installation.packages import install, make_package
from tests.killing import small_disk

# ECX of CPUID's leaves 1 and 0x80000001.
PENRYN = {1: 0x0008E3FD, 0x80000001: 1}
NEHALEM = {1: 0x0098E3BD, 0x80000001: 1}


def test_the_processor_that_runs_these_tests_passes(tmp_path):
    check_host(tmp_path / "not/yet")
    assert not any(tmp_path.iterdir())


def test_a_processor_below_the_minimum_is_told_what_it_lacks():
    check_processor(NEHALEM.get)
    with pytest.raises(BatonError, match=r"x86-64-v2.* lacks SSE4\.2, POPCNT\. "):
        check_processor(PENRYN.get)


def test_an_old_glibc_is_named():
    for version in ("2.28", "2.100", "3.0", "2.39.9000"):
        check_glibc(f"glibc {version}")
    for version in ("2.27", "2.9"):
        with pytest.raises(BatonError, match=f"needs glibc 2.28 or newer, and this host has glibc {version}"):
            check_glibc(f"glibc {version}")


def test_a_prefix_where_nothing_can_run_is_refused(tmp_path):
    with small_disk(tmp_path / "disk", 1 << 20):
        subprocess.run(["mount", "-o", "remount,noexec", tmp_path / "disk"], check=True)
        with pytest.raises(BatonError, match="noexec"):
            install(make_package(tmp_path / "new", "new"), tmp_path / "disk/prefix")
        assert not list((tmp_path / "disk").iterdir())


@pytest.mark.parametrize(("name", "words"), [("a:b", "holds ':'"), ("a;b", "holds ';'"), ("caf\udce9", "UTF-8")])
def test_a_prefix_that_libraries_cannot_be_loaded_from_is_refused(tmp_path, name, words):
    with pytest.raises(BatonError, match=words):
        check_host(tmp_path / name)
