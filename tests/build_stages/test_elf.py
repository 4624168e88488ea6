import random
import subprocess
import sys
from pathlib import Path

import pytest

from baton_build.elf import LOADER, newest_glibc, problems, read_binaries

# It comes with the development environment's Python, and can make a library without a compiler.
LINKER = Path(sys.prefix, "bin/x86_64-conda-linux-gnu-ld")


def link(path, *needed, rpath=None, runpath=None, defines=None, uses=False):
    """A library with no code. With `defines`, it has one symbol of that version, which another library `uses`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [LINKER, "-shared", "-o", path, f"-soname={path.name}", "--no-as-needed", *needed]
    command += [f"-rpath={rpath}", "--disable-new-dtags"] if rpath else []
    command += [f"-rpath={runpath}", "--enable-new-dtags"] if runpath else []
    command += ["--undefined=symbol"] if uses else []
    command += ["--defsym=symbol=ADDR(.data)"] if defines else []
    versions = path.with_suffix(".map")
    versions.write_text(f"{defines} {{ global: symbol; local: *; }};" if defines else "{ local: *; };")
    subprocess.run([LINKER, "--relocatable", "--format=binary", versions, "-o", path.with_suffix(".o")], check=True)
    subprocess.run([*command, f"--version-script={versions}", path.with_suffix(".o")], check=True)
    return path


def judge(release):
    return problems(release, read_binaries(release), "2.28")


@pytest.mark.parametrize(
    ("version", "passes"),
    [("GLIBC_2.3.4", True), ("GLIBC_2.28", True), ("GLIBC_2.29", False), ("GLIBC_ABI_DT_RELR", False)],
)
def test_a_file_of_any_name_that_needs_a_newer_glibc_is_named(tmp_path, version, passes):
    link(tmp_path / "release/data.txt", link(tmp_path / "host/libm.so.6", defines=version), uses=True)
    expected = [] if passes else [f"data.txt needs {version}, and a host may have only glibc 2.28"]
    assert judge(tmp_path / "release") == expected
    if passes:
        assert f"GLIBC_{newest_glibc(read_binaries(tmp_path / 'release'))}" == version


def test_a_file_whose_needs_cannot_be_read_does_not_pass(tmp_path):
    with link(tmp_path / "libbare.so").open("r+b") as file:
        for offset, size in ((0x28, 8), (0x3C, 4)):  # where the section headers are, and how many
            file.seek(offset)
            file.write(bytes(size))
    assert judge(tmp_path) == ["libbare.so has no section headers, so its needs cannot be read"]


def test_only_the_c_library_and_the_driver_may_come_from_the_host(tmp_path):
    host = [link(tmp_path / "host" / name) for name in ("libc.so.6", "libcuda.so.1", "libcrypt.so.1")]
    link(tmp_path / "release/libours.so", *host, rpath=f"{tmp_path}/host:$ORIGIN/../host")
    assert judge(tmp_path / "release") == [
        "libours.so needs libcrypt.so.1, which the loader would not find in the package"
    ]


def test_a_shipped_library_that_is_too_old_for_its_user_is_named(tmp_path):
    newer = link(tmp_path / "builder/libstdc++.so.6", defines="GLIBCXX_3.4.33")
    link(tmp_path / "release/libstdc++.so.6", defines="GLIBCXX_3.4.25")
    link(tmp_path / "release/libours.so", newer, uses=True, rpath="$ORIGIN")
    assert judge(tmp_path / "release") == ["libours.so needs GLIBCXX_3.4.33, which the package's libstdc++.so.6 lacks"]


def test_the_runtime_has_pythons_search_path_and_the_agent_its_launchers(tmp_path):
    link(tmp_path / "runtime/bin/python", rpath="$ORIGIN/../lib")
    runtimes, agents = link(tmp_path / "runtime/lib/libr.so"), link(tmp_path / "agent/_internal/liba.so")
    for module in ("runtime/lib/python/module.so", "agent/_internal/python/module.so", "agent/baton"):
        link(tmp_path / module, runtimes, agents)
    assert [line.split(",")[0] for line in judge(tmp_path)] == [
        "agent/_internal/python/module.so needs libr.so",
        "agent/baton needs liba.so",
        "agent/baton needs libr.so",
        "runtime/lib/python/module.so needs liba.so",
    ]


def test_a_library_with_a_runpath_can_use_only_what_python_has_loaded_already(tmp_path):
    early, late = (link(tmp_path / "runtime/lib" / name) for name in ("libearly.so", "liblate.so"))
    link(tmp_path / "runtime/bin/python", early, rpath="$ORIGIN/../lib")
    link(tmp_path / "runtime/wheel/module.so", early, late, runpath="$ORIGIN")
    assert [line.split(",")[0] for line in judge(tmp_path)] == ["runtime/wheel/module.so needs liblate.so"]


def test_the_gate_and_the_real_loader_agree_on_random_search_paths(tmp_path):
    choices, verdicts = random.Random(0), set()
    for trial in range(25):
        release, libraries = tmp_path / str(trial), []
        for number in range(3):
            folders = ":".join(f"${{ORIGIN}}/../{name}" for name in choices.sample("abc", 2))
            search = choices.choice([{}, {"rpath": folders}, {"rpath": folders}, {"runpath": folders}])
            needed = [*libraries[-1:], *(library for library in libraries[:-1] if choices.random() < 0.3)]
            libraries.append(link(release / choices.choice("abc") / f"lib{number}.so", *needed, **search))
        loads = all(
            subprocess.run([LOADER, "--list", path], env={}, capture_output=True, check=False).returncode == 0
            for path in libraries
        )
        assert (judge(release) == []) == loads, trial
        verdicts.add(loads)
    assert verdicts == {True, False}
