import itertools
import json
import os
import shutil
import subprocess

import pytest

from baton_build.archive import write_tar
from baton_build.deb import PAYLOAD, build_deb, debian_version
from baton_build.emit import TOP_FOLDER

pytestmark = pytest.mark.skipif(not shutil.which("dpkg"), reason="dpkg is the judge.")

LONG_NAME = "agent/" + "é long " * 20


@pytest.fixture
def tar(tmp_path):
    folder = tmp_path / TOP_FOLDER
    (folder / "agent").mkdir(parents=True)
    fields = {"version": "1.2.0rc1", "flavour": "cpu", "build": "abcd", "installed_bytes": 5 << 20}
    for name, content in {"package.json": json.dumps(fields), "agent/baton": "odd", LONG_NAME + "x": "long"}.items():
        (folder / name).write_text(content)
    (folder / "agent/baton").chmod(0o755)
    (folder / "agent/twin").hardlink_to(folder / "agent/baton")
    (folder / "baton").symlink_to("agent/baton")
    with (tmp_path / "candidate.tar").open("wb") as output:
        write_tar({f"{TOP_FOLDER}/{path.name}": path for path in sorted(folder.iterdir())}, output)
    return tmp_path / "candidate.tar"


def contents(folder):
    return {
        path.relative_to(folder): (path.is_symlink(), os.access(path, os.X_OK), path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def test_dpkg_finds_the_tars_files_and_their_checksums_in_the_deb(tar, tmp_path):
    deb, root = build_deb(tar, tmp_path / "baton.deb"), tmp_path / "root"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, root], check=True)
    assert contents(root / PAYLOAD) == contents(tmp_path / TOP_FOLDER)
    checked = subprocess.check_output(["md5sum", "--check", "DEBIAN/md5sums"], cwd=root)
    assert len(checked.splitlines()) == 4
    for script in ("postinst", "prerm", "postrm"):
        subprocess.run([root / "DEBIAN" / script, "upgrade"], check=True)  # which must leave everything alone
    fields = subprocess.check_output(["dpkg-deb", "--field", deb, "Package", "Version", "Installed-Size"], text=True)
    assert fields.splitlines() == ["Package: baton", "Version: 1.2.0~rc1", "Installed-Size: 5120"]


def test_the_same_tar_gives_the_same_deb(tar, tmp_path):
    first = build_deb(tar, tmp_path / "first.deb").read_bytes()
    os.utime(tar, (0, 0))
    assert build_deb(tar.rename(tmp_path / "moved.tar"), tmp_path / "second.deb").read_bytes() == first


def test_dpkg_orders_versions_as_python_does():
    versions = list(map(debian_version, ["0.9.0", "1.0.0.dev1", "1.0.0a1", "1.0.0rc2", "1.0.0", "1.0.0.post1"]))
    for earlier, later in itertools.pairwise(versions):
        subprocess.run(["dpkg", "--compare-versions", earlier, "lt", later], check=True)
