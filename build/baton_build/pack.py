"""Stage: turn an environment into a small tree that runs from any path, with no file changed at install."""

from pathlib import Path

from baton_build.environment import forget_builder
from baton_build.recipe import Flavour
from baton_build.shell import BuildError, run

# conda-pack adds these whatever its filters say. conda-unpack is never run: the runtime works without it, and it
# would rewrite hundreds of files for each prefix.
LEFTOVERS = ("bin/activate*", "bin/deactivate*", "bin/conda?unpack*", "tmp*")


def pack_environment(flavour: Flavour, environment: Path, output: Path, packer: Path, toolchain: Path) -> None:
    filters = [f"--include={rule[1:]}" if rule.startswith("!") else f"--exclude={rule}" for rule in flavour.prune]
    output.mkdir()
    options = (f"--prefix={environment}", f"--output={output}", "--format=no-archive", "--force", "--quiet")
    run(packer / "bin/python", "-I", "-m", "conda_pack.cli", *options, *filters)
    for pattern in LEFTOVERS:
        for leftover in output.glob(pattern):
            leftover.unlink()
    forget_builder(*output.glob("lib/python*/site-packages"))
    for pattern in flavour.strip:
        _rewrite(output, pattern, toolchain / "bin/strip", "--strip-unneeded", "-o")
    for pattern, *changes in map(str.split, flavour.relink):
        _rewrite(output, pattern, toolchain / "bin/patchelf", *changes, "--output")
    compile_bytecode(environment / "bin/python", output)


def compile_bytecode(python: Path, runtime: Path) -> None:
    """An installed tree may be read-only, and a copy may lose its times, so bytecode is not checked for age."""
    # In one process: what it has compiled before can change how a string is stored, so the order must not vary.
    options = ("-q", "-f", "--invalidation-mode=unchecked-hash", "-s", runtime.parent)
    run(python, "-I", "-B", "-m", "compileall", *options, runtime)


def _rewrite(runtime: Path, pattern: str, *command: str | Path) -> None:
    """`command` takes two more words: the file to write, and the file to read."""
    files = [path for path in runtime.glob(pattern) if not path.is_symlink()]
    if not files:
        raise BuildError(f"Nothing in the runtime matches {pattern!r}. Correct it in recipe.yaml.")
    for path in files:
        # Not in place: the file is a hard link into the package cache.
        rewritten = path.with_name(f"{path.name}.rewritten")
        run(*command, rewritten, path)
        rewritten.chmod(path.stat().st_mode)
        rewritten.replace(path)
