"""`make bench`: prints a table, and exits non-zero if a target is missed. Run it with nothing else running."""

import argparse
import contextlib
import signal
import subprocess
import sys
from pathlib import Path

from baton_build.recipe import CHECKOUT
from tests.benchmarks import (
    adapters,
    bundle,
    cluster,
    copying,
    documents,
    embeddings,
    endurance,
    estimates,
    grammars,
    journal,
    keys,
    load,
    package,
    predictions,
    replicas,
    report,
    sampling,
    serving,
    settings,
    spares,
    training,
)
from tests.benchmarks.results import Results, conditions
from tests.benchmarks.rows import Options, Row, run, select
from tests.harness import BATON

ROWS = [
    *serving.LARGE_ROWS,
    *serving.SMALL_ROWS,
    *load.ROWS,
    *serving.OTHER_ROWS,
    *grammars.ROWS,
    *embeddings.ROWS,
    Row("documents", documents.measure),
    *training.ROWS,
    Row("adapters", adapters.measure),
    Row("journal", journal.measure),
    Row("bundle", bundle.measure),
    Row("sampling", sampling.measure),
    Row("keys", keys.measure),
    Row("endurance", endurance.measure),
    *package.ROWS,
    *estimates.ROWS,
    *predictions.ROWS,
    Row("copying", lambda *_: copying.measure()),
    Row("spares", spares.measure),
    *cluster.ROWS,
    Row("replicas", replicas.measure),
    *settings.ROWS,
]


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="GROUP[/ROW]", help="the report keeps the other rows' last figures")
    parser.add_argument("--list", action="store_true", help="name the rows")
    parser.add_argument("--baton", type=Path, help="an installed bin/baton to time in place of this checkout")
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    parser.add_argument("--quick", action="store_true", help="try the harness on the smallest model and little work")
    parser.add_argument("--output", type=Path, help="default: dist/bench, or dist/bench-quick")
    arguments = parser.parse_args()
    if arguments.baton and not arguments.baton.is_file():
        parser.error(f"{arguments.baton} is not a file. Name the bin/baton that `baton install` printed.")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    try:
        return arguments, select(ROWS, arguments.names)
    except ValueError as error:
        parser.error(str(error))


def main():
    arguments, rows = parse()
    if arguments.list:
        print(*(row.name + " (only if named)" * row.optional for row in ROWS), sep="\n")
        return 0
    options = Options((arguments.baton.absolute(),) if arguments.baton else BATON, arguments.rounds, arguments.quick)
    folder = arguments.output or CHECKOUT / "dist" / ("bench-quick" if options.quick else "bench")
    results, table, met = Results(folder, [row.name for row in ROWS]), sys.stdout, True
    version = subprocess.check_output([*options.baton, "--version"], text=True).strip()
    origin = "installed" if arguments.baton else "from the checkout"
    today = conditions(f"{version}, {origin}" + ", with --quick: the figures mean nothing" * options.quick)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(report.HEADER, flush=True)
    try:
        with contextlib.redirect_stdout(sys.stderr), contextlib.closing(run(rows, options)) as finished:
            for row, figures, seconds in finished:
                print(*figures, sep="\n", file=table, flush=True)
                print(f"==> {row.name} took {seconds:.0f} s")
                results.record(row.name, figures, seconds, today)
                met &= all(figure.met for figure in figures)
    except KeyboardInterrupt:
        met = False
    finally:
        results.write_report()
        print(f"==> The report is in {folder}", file=sys.stderr)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
