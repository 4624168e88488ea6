import io
import json
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
from backports import zstd

from baton_agent.errors import BatonError
from baton_agent.install import install_package, read_package
from baton_agent.models.files import quietly

LIBRARY = random.Random(0).randbytes(300_000)


def make_package(folder, build, members=None, **changes):
    (folder / "agent").mkdir(parents=True)
    (folder / "agent/baton").write_text(f"#!/bin/sh\necho {build}\n")
    (folder / "agent/baton").chmod(0o755)
    checked = {zstd.CompressionParameter.checksum_flag: 1}
    with (
        zstd.open(folder / "layer", "w", options=checked) as stream,
        tarfile.open(fileobj=stream, mode="w|") as archive,
    ):
        for name, content in (members or {"runtime/lib/library": LIBRARY}).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    fields = {
        "format": 1,
        "version": "1.0",
        "flavour": "cpu",
        "build": build,
        "layers": ["layer"],
        "installed_bytes": 1,
    }
    (folder / "package.json").write_text(json.dumps(fields | changes))
    return folder


def install(folder, prefix, progress=quietly):
    return install_package(read_package(folder), prefix, progress)


def running(prefix):
    return subprocess.check_output([prefix / "bin/baton"], text=True).strip()


def library(prefix):
    return (prefix / "bin/baton").resolve().parent.parent / "runtime/lib/library"


def files(prefix):
    return sorted(prefix.rglob("*"))


@pytest.fixture
def prefix(tmp_path):
    """One with a release installed, whose package is gone."""
    prefix = tmp_path / "l'été du baton"
    install(make_package(tmp_path / "old", "old"), prefix)
    shutil.rmtree(tmp_path / "old")
    return prefix


def test_the_command_runs_with_its_runtime_beside_it_even_after_the_prefix_moves(tmp_path, prefix):
    moved = prefix.rename(tmp_path / "moved")
    assert running(moved) == "old"
    assert library(moved).read_bytes() == LIBRARY


def test_a_bin_folder_that_is_a_link_to_elsewhere_works(tmp_path):
    (tmp_path / "some/where/else").mkdir(parents=True)
    (tmp_path / "bin").symlink_to("some/where/else")
    for build in ("old", "new"):
        install(make_package(tmp_path / build, build), tmp_path)
    assert running(tmp_path) == "new"


def test_the_old_release_runs_until_the_new_one_is_whole_and_keeps_its_files(tmp_path, prefix):
    old_library, meanwhile = library(prefix), []
    install(make_package(tmp_path / "new", "new"), prefix, lambda *_: meanwhile.append(running(prefix)))
    assert set(meanwhile) == {"old"}
    assert running(prefix) == "new"
    assert old_library.exists()


def test_installing_the_same_build_again_mends_it(tmp_path, prefix):
    before = files(prefix)
    library(prefix).write_bytes(b"damaged")
    install(make_package(tmp_path / "again", "old"), prefix)
    assert library(prefix).read_bytes() == LIBRARY
    assert files(prefix) == before


def test_a_killed_install_leaves_the_old_release_and_the_next_clears_up(tmp_path, prefix):
    package = make_package(tmp_path / "new", "new")
    program = (
        "import os, sys; from baton_agent.install import *\n"
        "install_package(read_package(Path(sys.argv[1])), Path(sys.argv[2]), lambda *_: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", program, package, prefix], check=False).returncode == -9
    assert running(prefix) == "old"
    install(package, prefix)
    assert running(prefix) == "new"
    assert len(list(prefix.rglob("library"))) == 2


def test_a_layer_changed_or_cut_anywhere_is_named_and_nothing_is_installed(tmp_path, prefix):
    package, before = make_package(tmp_path / "new", "new"), files(prefix)
    whole = (package / "layer").read_bytes()
    for place in [0, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 10)]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            (package / "layer").write_bytes(damaged)
            with pytest.raises(BatonError, match=r"new/layer is damaged.*Copy the tar"):
                install(package, prefix)
            assert files(prefix) == before
    assert running(prefix) == "old"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"installed_bytes": 10**18}, r"Installing needs .* free"),
        ({"layers": ["layer", "absent"]}, "absent is missing"),
        ({"format": 2}, "another release"),
        ({"layers": None}, r"package\.json is damaged"),
        ({"members": {"../../../../outside": b""}}, "layer is damaged"),
    ],
)
def test_a_package_that_cannot_be_installed_changes_nothing(tmp_path, prefix, changes, words):
    before = files(prefix)
    with pytest.raises(BatonError, match=words):
        install(make_package(tmp_path / "new", "new", **changes), prefix)
    assert files(prefix) == before


def test_two_installs_do_not_write_at_once(tmp_path, prefix):
    other = make_package(tmp_path / "other", "other")

    def interfere(*_):
        with pytest.raises(BatonError, match="Another `baton install`"):
            install(other, prefix)

    install(make_package(tmp_path / "new", "new"), prefix, interfere)
    assert running(prefix) == "new"


def test_somebody_elses_baton_is_not_overwritten(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/baton").write_text("theirs")
    with pytest.raises(BatonError, match="did not put it there"):
        install(make_package(tmp_path / "new", "new"), tmp_path)
    assert (tmp_path / "bin/baton").read_text() == "theirs"


def test_a_prefix_that_cannot_be_written_is_named_with_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BatonError, match=r"Could not install in .*file.*Choose a --prefix"):
        install(make_package(tmp_path / "new", "new"), tmp_path / "file")


def test_the_command_says_when_it_is_not_run_from_a_package(tmp_path):
    command = [sys.executable, "-m", "baton_agent", "install", "--prefix", tmp_path / "prefix"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ")
    assert "is not an unpacked package" in result.stderr
    assert not (tmp_path / "prefix").exists()
