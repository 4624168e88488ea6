import itertools
import os
import random
import shutil
import subprocess
import sys

import pytest

from baton_agent.errors import BatonError
from baton_agent.installation.prefix import Prefix
from baton_agent.verification.files import check_release
from baton_build.freeze import DEFERRED_LIBRARIES
from tests.agent.installation import packages
from tests.agent.installation.packages import LIBRARY, builds, install, make_package, node, release, rollback, running
from tests.killing import killable, small_disk


def library(prefix):
    return release(prefix) / "runtime/lib/library"


def files(prefix):
    return sorted(prefix.rglob("*"))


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


def test_installing_the_same_build_again_mends_it_and_keeps_the_way_back(tmp_path, prefix):
    package = make_package(tmp_path / "new", "new")
    install(package, prefix)
    for _ in range(3):
        library(prefix).write_bytes(b"damaged")
        install(package, prefix)
        assert library(prefix).read_bytes() == LIBRARY
        assert builds(prefix) == ["new", "old"]
    rollback(prefix)
    assert running(prefix) == "old"


@pytest.mark.parametrize("build", ["new", "second"])
def test_an_install_killed_before_any_of_its_writes_leaves_a_whole_release_and_a_way_back(tmp_path, prefix, build):
    install(make_package(tmp_path / "second", "second"), prefix)
    package, seen = make_package(tmp_path / "package", build), set()
    with killable(packages.__name__) as run:
        for point in itertools.count():
            trial = shutil.copytree(prefix, tmp_path / "trial", symlinks=True)
            finished = run("install", package, trial, point=point) is not None
            is_new = release(trial).name != release(prefix).name
            seen.add((is_new, finished))
            assert running(trial) == (build if is_new else "second")
            earlier = "second" if is_new and build == "new" else "old"
            assert Prefix(trial).previous().name == f"1.0-cpu-{earlier}"
            assert not check_release(release(trial)).differences + check_release(Prefix(trial).previous()).differences
            install(package, trial)
            assert builds(trial) == (["new", "second"] if build == "new" else ["old", "second"])
            assert not list(trial.rglob(".work")) + list(trial.rglob(".baton*"))
            shutil.rmtree(trial)
            if finished:
                break
    assert seen == {(False, False), (True, False), (True, True)}


@pytest.mark.parametrize("build", ["new", "old"])
def test_a_disk_that_fills_at_any_point_leaves_the_old_release_and_no_litter(tmp_path, build):
    prefix, package, refusals = tmp_path / "disk/prefix", make_package(tmp_path / "package", build), 0
    with small_disk(tmp_path / "disk", 8 << 20) as leave:
        install(make_package(tmp_path / "old", "old"), prefix)
        before = files(prefix)
        needed_pages = sum(path.stat().st_blocks for path in before) // 8
        for pages in sorted({*range(0, needed_pages, 9), *range(needed_pages - 5, needed_pages + 1)}):
            leave(pages * 4096)
            try:
                install(package, prefix)
                break
            except BatonError as error:
                refusals += "No space left" in str(error)
            assert (running(prefix), files(prefix)) == ("old", before)
        assert refusals > 5
        assert (running(prefix), files(prefix) != before) == (build, True)


def test_only_the_previous_release_is_kept_and_any_that_a_node_still_runs(tmp_path, prefix):
    with node(prefix) as build_of_node:
        for build in ("second", "third", "fourth"):
            install(make_package(tmp_path / build, build), prefix)
        assert builds(prefix) == ["fourth", "old", "third"]
        assert build_of_node() == "old"
    install(make_package(tmp_path / "fifth", "fifth"), prefix)
    assert builds(prefix) == ["fifth", "fourth"]


def test_a_release_that_an_unseen_process_holds_is_not_pruned(tmp_path, prefix):
    program = (
        "import sys; from baton_agent.release import hold_release\n"
        "sys.frozen, sys.executable = True, sys.argv[1]\n"
        "hold_release(); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, prefix / "bin/baton"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for build in ("second", "third"):
            install(make_package(tmp_path / build, build), prefix)
        assert builds(prefix) == ["old", "second", "third"]


def test_what_is_installed_under_a_strict_umask_is_open_to_every_user(tmp_path):
    before = os.umask(0o077)
    try:
        install(make_package(tmp_path / "new", "new"), tmp_path / "opt/baton")
    finally:
        assert os.umask(before) == 0o077
    for path in (tmp_path / "opt", *files(tmp_path / "opt")):
        assert path.stat().st_mode & 0o777 == (0o755 if path.is_dir() or path.name == "baton" else 0o644), path


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("agent/baton", b"damaged", "changed: agent/baton"),
        ("agent/baton", None, "missing: agent/baton"),
        ("manifest.json", None, "manifest.json is missing or damaged"),
        ("manifest.json", b"[]", "manifest.json is missing or damaged"),
    ],
)
def test_a_package_that_differs_from_its_manifest_is_not_installed(tmp_path, prefix, file, content, words):
    package, before = make_package(tmp_path / "new", "new"), files(prefix)
    (package / file).write_bytes(content) if content else (package / file).unlink()
    with pytest.raises(BatonError, match=words):
        install(package, prefix)
    assert files(prefix) == before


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
        ({"members": {"runtime/stray": b""}}, "added: runtime/stray"),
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


def test_the_installer_needs_none_of_the_libraries_that_are_still_compressed():
    program = "import sys, baton_agent.cli.main, baton_agent.cli.install; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "baton_agent.installation.install" in imported
    assert not set(DEFERRED_LIBRARIES) & set(imported)
