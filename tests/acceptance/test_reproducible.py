"""`make reproducible`: the package in dist/ is built a second time, elsewhere and offline, and comes out the same."""

import os
import subprocess
import tarfile
from hashlib import file_digest

import pytest

from baton_build.cache import cache_root, file_sha256, scratch_folder
from baton_build.dist import KINDS
from baton_build.emit import artifact_path
from baton_build.environment import tool_environment
from baton_build.manifest import differences, read_manifest
from baton_build.recipe import CHECKOUT, read_recipe
from tests.acceptance.checkouts import copy_checkout

FLAVOUR = os.environ.get("FLAVOUR", "cpu")
# What was downloaded, and llama.cpp. Every environment and layer, and the frozen agent, is made again.
REUSED = ("bootstrap", "conda", "downloads", "llama")


def members(tar):
    with tarfile.open(tar) as archive:
        return {
            member.name: file_digest(archive.extractfile(member), "sha256").hexdigest() if member.isfile() else None
            for member in archive
        }


@pytest.mark.timeout(7200)
def test_a_second_build_from_another_path_with_no_network_gives_the_same_files():
    bwrap = tool_environment(read_recipe(), "toolchain") / "bin/bwrap"
    with scratch_folder() as scratch:
        copy, cache = copy_checkout(scratch / "another checkout"), scratch / "cache"
        cache.mkdir()
        for name in REUSED:
            (cache / name).symlink_to(cache_root() / name)
        # A network namespace that has only its loopback.
        offline = [bwrap, "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
        another_builder = os.environ | {"BATON_BUILD_CACHE": str(cache), "TZ": "Pacific/Chatham", "LC_ALL": "C"}

        subprocess.run(
            [*offline, "make", "package", f"FLAVOUR={FLAVOUR}"], cwd=copy, env=another_builder, umask=0o077, check=True
        )

        assert (
            differences(*(read_manifest(artifact_path(root, FLAVOUR, "manifest.json")) for root in (CHECKOUT, copy)))
            == []
        )
        assert members(artifact_path(CHECKOUT, FLAVOUR)) == members(artifact_path(copy, FLAVOUR))
        # The gates' report holds times, and the builder's processor.
        for kind in sorted(set(KINDS) - {"gates.json"}):
            first, second = (file_sha256(artifact_path(root, FLAVOUR, kind)) for root in (CHECKOUT, copy))
            assert first == second, kind
