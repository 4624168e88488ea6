"""What `baton verify` finds out about this install and this host. Each check is passed, failed or not checked."""

from dataclasses import asdict
from typing import Any

from baton_agent.errors import BatonError
from baton_agent.node import cards, resources
from baton_agent.node.folder import StateFolder
from baton_agent.release import release_folder
from baton_agent.verification import parity
from baton_agent.verification.files import check_release
from baton_contract.jobs import Progress

PASSED, FAILED, NOT_CHECKED = "passed", "failed", "not checked"


def check_host(state: StateFolder, progress: Progress) -> dict[str, Any]:
    """What `baton verify --json` prints."""
    files = _check_files(progress)
    if files["outcome"] == FAILED:
        tests = {"outcome": NOT_CHECKED, "reason": "A runtime whose files are in doubt is not run."}
    else:
        tests = _check_parity(state, progress)
    return {"passed": files["outcome"] == tests["outcome"] == PASSED, "files": files, "parity": tests}


def _check_files(progress: Progress) -> dict[str, Any]:
    if not (release := release_folder()):
        return {"outcome": NOT_CHECKED, "reason": "A checkout or a pip install has no manifest. A package has."}
    try:
        report = check_release(release, progress)
    except BatonError as error:
        return {"outcome": FAILED, "reason": str(error)}
    return {"outcome": FAILED if report.differences else PASSED, "release": str(release), **asdict(report)}


def _check_parity(state: StateFolder, progress: Progress) -> dict[str, Any]:
    obstacles = cards.find_obstacles(state)
    # The tests use one card, for both backends.
    usable = [card for card in resources.own_cards()[0] if not any(card.uuid in each.uuids for each in obstacles)]
    chosen = sorted(usable, key=lambda card: card.free_bytes)[-1:]
    on_cards = {"card": cards.name(chosen) or None, "unusable_cards": [obstacle.words for obstacle in obstacles]}
    try:
        report = parity.run_parity(state, [card.uuid for card in chosen], progress)
    except BatonError as error:
        return {
            "outcome": NOT_CHECKED if isinstance(error, parity.NoTests) else FAILED,
            "reason": str(error),
            **on_cards,
        }
    return {"outcome": PASSED if report["passed"] else FAILED, **report, **on_cards, "log": str(parity.log_file(state))}
