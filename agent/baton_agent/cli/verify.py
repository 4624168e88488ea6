"""`baton verify`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.options import AsJson
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import columns, layers, printable
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes
from baton_agent.verification.deployment import check_deployment
from baton_agent.verification.files import Difference
from baton_agent.verification.host import FAILED, NOT_CHECKED, check_host
from baton_agent.verification.trial import LONG_PROMPT_TOKENS

_Name = Annotated[str | None, typer.Argument(metavar="[NAME]", help="A deployment. Default: check this install.")]
_PromptTokens = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help=f"With NAME: the length of the long prompt. Default: {LONG_PROMPT_TOKENS}."),
]


def verify(name: _Name = None, prompt_tokens: _PromptTokens = None, as_json: AsJson = False) -> None:
    """Check every installed file, and rerun the parity tests on this host.

    With NAME, compare that running deployment with transformers, or for a GGUF with unsliced llama.cpp.

    The exit status is 0 only if every check ran and passed.
    """
    if name is None and prompt_tokens:
        raise BatonError("--prompt-tokens is for a deployment. Give its NAME too.")
    state = StateFolder.locate()
    with showing_progress(in_bytes=False) as progress:
        if name is None:
            report = check_host(state, progress)
        else:
            with client.connect(state) as node:
                report = check_deployment(state, node, printable(name), prompt_tokens or LONG_PROMPT_TOKENS, progress)
    lines = _host_lines(report) if name is None else _deployment_lines(report)
    print(json.dumps(report, indent=2) if as_json else printable("\n".join(lines)), flush=True)
    if not report["passed"]:
        raise BatonError(_host_shortfall(report) if name is None else _deployment_shortfall(report))


def _host_lines(report: dict[str, Any]) -> Iterator[str]:
    files, parity = report["files"], report["parity"]
    if "reason" in files:
        yield f"Files: {files['outcome']}. {files['reason']}"
    else:
        amount = f"{files['listed_files']:,} files ({format_bytes(files['listed_bytes'])})"
        yield f"Files: {files['outcome']}. The manifest of {files['release']} lists {amount}."
        yield from (f"  {Difference(**each)}" for each in files["differences"])
        yield "Its own SHA-256, to find in the signed SHA256SUMS:"
        yield f"  {files['manifest_sha256']}"
    yield ""
    yield from parity.get("unusable_cards", ())
    if "reason" in parity:
        yield f"Parity: {parity['outcome']}. {parity['reason']}"
        return
    rows = [["CHECK", "NAME", "DEVICE", "ERROR", "TOLERANCE"]]
    rows += [
        [*(e[key] for key in ("check", "name", "device")), _figure(e["error"]), _figure(e["tolerance"])]
        for e in parity["errors"]
    ]
    yield from columns(rows)
    yield ""
    yield f"Libraries: {', '.join(map(' '.join, parity['libraries'].items()))}"
    yield f"CPU: {parity['cpu']['name']} ({', '.join(parity['cpu']['features'])})"
    yield f"Card: {parity['card'] or 'none was tested'}"
    yield f"Parity: {parity['outcome']}. {parity['tests_passed']:,} of {parity['tests']:,} tests passed."
    yield from (f"  {failure}" for failure in parity["failures"])


def _host_shortfall(report: dict[str, Any]) -> str:
    files, parity = report["files"], report["parity"]
    if files["outcome"] == FAILED:
        return "The installed files are not those of the package. Install it again, from a tar whose sum is right."
    if parity["outcome"] == FAILED:
        details = f" The details are in {parity['log']}." if "log" in parity else ""
        return f"The parity tests failed here, so do not trust this host's answers.{details}"
    unchecked = "the files and the arithmetic" if parity["outcome"] == NOT_CHECKED else "the files"
    return f"Nothing failed, but {unchecked} could not be checked. Only an installed package can be verified in full."


def _deployment_lines(report: dict[str, Any]) -> Iterator[str]:
    several = len({part["replica"] for part in report["slices"]}) > 1

    def label(words: str, row: dict[str, Any]) -> str:
        return f"replica {row['replica']}: {words}" if several else words

    slices = [[label(layers(part), part), part["node"], part["compute"] or "-"] for part in report["slices"]]
    yield from columns([["LAYERS", "NODE", "COMPUTE"], *slices])
    yield ""
    rows = [["CASE", "PROMPT", "CACHED", "COMPARED", "GUESSED", "MEDIAN ERROR", "LARGEST ERROR", ""]]
    for case in report["cases"]:
        counts = (str(case[f"{kind}_tokens"]) for kind in ("prompt", "cached", "compared", "guessed"))
        errors = map(_figure, case["error"].values())
        rows.append([label(case["name"], case), *counts, *errors, "" if case["passed"] else "FAILED"])
    rows.append(["tolerance", "", "", "", "", *map(_figure, report["tolerance"].values()), ""])
    yield from columns(rows)
    yield ""
    yield from report["notes"]
    if report["passed"]:
        yield f"{report['name']} agrees with {report['oracle']}."


def _deployment_shortfall(report: dict[str, Any]) -> str:
    name = report["name"]
    return (
        f"{name} does not agree with {report['oracle']}, so do not trust its answers. Run `baton verify` on each of "
        f"its nodes. If they pass, run `baton undeploy {name}` and `baton remove {name}`, which deletes the nodes' "
        "copies, and import and deploy it again."
    )


def _figure(value: float | None) -> str:
    return "not a number" if value is None else f"{value:.1e}"
