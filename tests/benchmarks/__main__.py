"""`make bench`: prints a table, and exits non-zero if a target is missed. Run it with nothing else running."""

import argparse
import contextlib
import sys

from tests.benchmarks import cluster, copying, estimates, report, serving
from tests.gguf_models import convert
from tests.harness import BATON
from tests.models import SMOL_LARGE, download


def figures(options):
    if "serving" in options.parts:
        yield from serving.compare(download(options.model), options.repeats, options.baton)
    if "estimates" in options.parts:
        yield from estimates.compare(download(options.model), "16-bit", [1, 3])
        yield from estimates.compare(convert(options.model, "q4_k_m"), "Q4_K_M", [1])
    if "copying" in options.parts:
        yield from copying.measure()
    if "cluster" in options.parts:
        yield from cluster.measure()


def main():
    parts = ["serving", "estimates", "copying", "cluster"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default=SMOL_LARGE, help="a Hugging Face repository")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baton", default=BATON, help="an installed bin/baton to time in place of this checkout")
    options = parser.parse_args()

    table, met = sys.stdout, True
    print(report.HEADER, flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        for figure in figures(options):
            print(figure, file=table, flush=True)
            met &= figure.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
