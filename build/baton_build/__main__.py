"""The commands behind the Makefile."""

import argparse
import platform
import signal
import sys

from baton_build.demo import demonstrate
from baton_build.develop import develop
from baton_build.lock import lock_all
from baton_build.package import package
from baton_build.recipe import CHECKOUT, read_recipe
from baton_build.shell import BuildError, say


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="baton_build")
    commands = parser.add_subparsers(dest="command", required=True)
    locking = commands.add_parser("lock", help="resolve recipe.yaml into runtime/locks")
    locking.add_argument("--keep-versions", action="store_true")
    commands.add_parser("env", help="set up .venv").add_argument("--without-fast-backend", action="store_true")
    serving = commands.add_parser("run", help="set up, and serve a model")
    serving.add_argument("model")
    serving.add_argument("--listen")
    packaging = commands.add_parser("package", help="build a package, and prove it")
    packaging.add_argument("flavour")
    packaging.add_argument("--card-architectures", default="")
    packaging.add_argument("--signing-key", default="")
    return parser


def _dispatch(arguments: argparse.Namespace) -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise BuildError(f"Baton builds on Linux x86_64 only, and this is {platform.system()} {platform.machine()}.")
    if arguments.command == "lock":
        lock_all(read_recipe(), keep_versions=arguments.keep_versions)
    elif arguments.command == "env":
        develop(read_recipe(), fast_backend=not arguments.without_fast_backend)
    elif arguments.command == "run":
        sys.exit(demonstrate(read_recipe(), arguments.model, arguments.listen))
    else:
        artifact = package(
            CHECKOUT,
            arguments.flavour,
            card_architectures=arguments.card_architectures,
            signing_key=arguments.signing_key,
        )
        signed = "signed" if arguments.signing_key else "not signed, since there is no SIGNING_KEY"
        say(f"Every gate passed: {artifact.stat().st_size / 1e6:.0f} MB. SHA256SUMS is {signed}")
        print(artifact)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children and scratch folders go too
    try:
        _dispatch(_parser().parse_args())
    except (BuildError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
