import re

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from baton_build.lockfile import lock_path, read_lock, write_lock
from baton_build.recipe import CHECKOUT, read_pyproject, read_recipe
from baton_build.shell import BuildError
from tests.build_stages.editing import replace_once

RECIPE = read_recipe()
LOCKS = {name: read_lock(RECIPE, name) for name in RECIPE.environments}


def versions(lock):
    return {pin.name: pin.version for pin in (*lock.wheels, *lock.sources, *lock.conda)}


def test_a_version_in_pyproject_reaches_the_conda_request(checkout):
    replace_once(checkout / "pyproject.toml", '"torch==2.13.0"', '"torch==2.99.*"')
    assert "pytorch 2.99.* cpu_mkl*" in read_recipe(checkout).environments["cpu"].conda


def test_every_dependency_of_the_distribution_is_shipped():
    declared = {
        canonicalize_name(Requirement(line).name) for line in read_pyproject(CHECKOUT)["project"]["dependencies"]
    }
    shipped = {name.replace("pytorch", "torch") for name in versions(LOCKS["agent"]) | versions(LOCKS["cpu"])}
    assert declared <= shipped


def test_the_agent_is_frozen_from_an_environment_with_no_model_library():
    assert not {"pytorch", "torch", "transformers", "llama-cpp-python", "numpy"} & set(versions(LOCKS["agent"]))


@pytest.mark.parametrize("name", ["cpu", "agent"])
def test_what_is_shipped_has_the_versions_that_are_tested(name):
    shipped = versions(LOCKS[name])
    if name == "agent":
        del shipped["libgomp"]  # libgcc's default OpenMP, which the agent never loads; torch chooses LLVM's
    assert shipped.items() <= versions(LOCKS["development"]).items()


@pytest.mark.parametrize("name", LOCKS)
def test_a_lock_has_hashes_and_no_addresses(name):
    lock = LOCKS[name]
    assert "://" not in lock_path(RECIPE, name).read_text()
    assert all(re.fullmatch("[0-9a-f]{64}", pin.sha256) for pin in (*lock.conda, *lock.wheels, *lock.sources))


def test_every_locked_wheel_suits_the_oldest_glibc():
    oldest = int(RECIPE.environments["development"].glibc.split(".")[1])
    suitable = {"any", *(f"manylinux{older}_x86_64" for older in (1, 2010, 2014))}
    suitable |= {f"manylinux_2_{minor}_x86_64" for minor in range(oldest + 1)}
    for pin in (*LOCKS["development"].wheels, *LOCKS["cuda"].wheels):
        assert {tag.platform for tag in parse_wheel_filename(pin.file)[3]} & suitable, pin.file


def test_the_cuda_flavour_differs_from_what_is_tested_only_in_what_it_adds():
    cuda, tested = versions(LOCKS["cuda"]), versions(LOCKS["development"])
    assert cuda["torch"] == tested["pytorch"]
    assert {name for name in cuda.keys() & tested.keys() if cuda[name] != tested[name]} == set()


def test_llama_is_compiled_against_the_cuda_that_torch_brings():
    assert versions(LOCKS["cuda"])["cuda-toolkit"].startswith(versions(LOCKS["cuda-toolchain"])["cuda-version"] + ".")


def test_the_docs_name_the_card_architectures_that_are_built():
    named = " ".join(map(str, RECIPE.flavour("cuda").card_architectures))
    assert f"`{named}`" in (CHECKOUT / "docs/building.md").read_text()


def test_a_builder_chooses_card_architectures_and_a_bad_choice_is_named():
    assert RECIPE.flavour("cuda", "90, 86 90").card_architectures == (86, 90)
    with pytest.raises(BuildError, match="without the dot"):
        RECIPE.flavour("cuda", "8.6")
    with pytest.raises(BuildError, match="FLAVOUR=cuda"):
        RECIPE.flavour("cpu", "90")


def test_a_lock_reads_back_as_it_was_written(checkout):
    recipe = read_recipe(checkout)
    lock_path(recipe, "cpu").unlink()
    write_lock(lock_path(recipe, "cpu"), LOCKS["cpu"])
    assert read_lock(recipe, "cpu") == LOCKS["cpu"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("pyproject.toml", '"transformers==', '"transformers>='),
        ("recipe.yaml", "      - gguf\n", ""),
        ("recipe.yaml", 'glibc: "2.28"', 'glibc: "2.34"'),
        ("runtime/locks/cpu.yaml", "format: 1", "format: 2"),
        ("runtime/locks/cpu.yaml", "format: 1", "<<<<<<< HEAD\nformat: 1"),
    ],
)
def test_a_lock_that_no_longer_matches_is_refused_with_the_remedy(checkout, file, old, new):
    replace_once(checkout / file, old, new)
    with pytest.raises(BuildError, match="make lock"):
        read_lock(read_recipe(checkout), "cpu")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("      - gguf\n", "      - gguff\n", "gguff, which pyproject.toml does not declare"),
        ("    llama_libraries:", "    llama_library:", "llama_library"),
        ("    groups: [package]", "    group: [package]", "group"),
        ('glibc: "2.28"', "glibc: [", "malformed"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(checkout, old, new, words):
    replace_once(checkout / "recipe.yaml", old, new)
    with pytest.raises(BuildError, match=words):
        read_recipe(checkout)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(checkout):
    for path in (checkout / "recipe.yaml", checkout / "pyproject.toml", checkout / "runtime/locks/cpu.yaml"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_lock(read_recipe(checkout), "cpu") == LOCKS["cpu"]
