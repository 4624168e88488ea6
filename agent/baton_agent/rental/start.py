"""What a container is made with: its start script, and the settings that the script hands to the node."""

import base64
import hashlib
import math
import re
import shlex
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from baton_agent.errors import BatonError
from baton_agent.rental.package import Package

# It has curl. The cuda package brings its own libraries, so no CUDA image is needed.
IMAGE = "vastai/base-image:stock-ubuntu24.04-py312"
FOLDER = "/root/baton-rental"
STATE = "/root/.local/state/baton"
LONGEST_SCRIPT = 4000
# Of the operator's settings, as they are quoted. With ours, in base64, they stay under the provider's 32,768.
MOST_SETTINGS_BYTES = 16_000
_NOTICE_S = 20
_PIECE = 200  # the provider's limit for one variable is 256
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OURS = re.compile(
    r"BATON_(JOIN|NAME|RELAY|COLLECTOR|COLLECTOR_READ|RUN|STATE|SETTINGS)|(VAST|CONTAINER|RENTAL)_.*|HOME|XDG_STATE_HOME"
)
# A shell refuses these, or changes them.
_SHELLS = re.compile(r"_|BASH.*|E?UID|PPID|GROUPS|SHELLOPTS|SHLVL|OPTIND|LINENO|S?RANDOM|SECONDS|EPOCH.*TIME|FUNCNAME")


@dataclass(frozen=True)
class Outfit:
    """What all the machines of one `up` are given."""

    package: Package
    package_url: str | None = field(repr=False)
    settings: Mapping[str, str] = field(repr=False)  # the node's environment, but for its name and its invite
    image: str
    disk_gb: int
    api_url: str
    ssh_key: str  # the public one

    def order(self, label: str, name: str, invite: str, now_s: float, deadline_s: float) -> dict[str, Any]:
        """The body of a create."""
        settings = {**self.settings, "BATON_NAME": name, "BATON_JOIN": invite}
        text = f"url={shlex.quote(self.package_url or '')}\n{_exports(settings)}".encode()
        # Newlines, which the shell drops, stand in for base64's padding.
        pieces = textwrap.wrap(base64.b64encode(text + b"\n" * (-len(text) % 3)).decode(), _PIECE)
        facts = {
            "DEADLINE": math.floor(deadline_s),
            "SPAN": math.ceil(deadline_s - now_s),
            "NOTICE": _NOTICE_S,
            "API": self.api_url,
            "FOLDER": FOLDER,
            "SSH_KEY": self.ssh_key,
            "SHA256": self.package.sha256,
            "BYTES": self.package.size_bytes,
            "SETTINGS_SHA256": hashlib.sha256(text).hexdigest(),
        }
        return {
            "client_id": "me",
            "image": self.image,
            "disk": self.disk_gb,
            "label": label,
            "runtype": "ssh_direc ssh_proxy",  # as the provider's own client spells it. Not every host has open ports
            "cancel_unavail": True,  # or one that cannot start at once is kept, stopped, and its disk is billed
            "env": {f"RENTAL_{index}": piece for index, piece in enumerate(pieces)},
            "onstart": _script(facts),
        }


def operators_settings(pairs: Iterable[str]) -> dict[str, str]:
    """From `--env`. No error repeats a value, which may be a secret."""
    settings = {}
    for pair in pairs:
        name, has_value, value = pair.partition("=")
        if not has_value or not _NAME.fullmatch(name):
            raise BatonError("--env takes NAME=VALUE. A name is letters, digits and _, and starts with no digit.")
        if _OURS.fullmatch(name) or _SHELLS.fullmatch(name):
            raise BatonError(f"--env cannot set {name}, which Baton, vast.ai or the shell sets. Leave it out.")
        if re.search("[\ud800-\udfff]", value):
            raise BatonError(f"The value of --env {name} is not UTF-8 text.")
        settings[name] = value
    if (size_bytes := len(_exports(settings).encode())) > MOST_SETTINGS_BYTES:
        raise BatonError(f"--env gives {size_bytes:,} bytes, and there is room for {MOST_SETTINGS_BYTES:,}.")
    return settings


def checked_url(url: str | None) -> str | None:
    """It is written between double quotes, for curl."""
    if url is not None and not re.fullmatch(r"https?://[!#-\[\]-~]{1,4000}", url):
        raise BatonError("--package-url takes an http or https address. Percent-encode its spaces, quotes and accents.")
    return url


def _exports(settings: Mapping[str, str]) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in settings.items())


def _script(facts: Mapping[str, object]) -> str:
    lines = map(str.strip, resources.files("baton_agent.rental").joinpath("start.sh").read_text().splitlines())
    heading = [f"{name}={shlex.quote(str(value))}" for name, value in facts.items()]
    script = "\n".join(["#!/bin/sh", *heading, *(line for line in lines if not line.startswith("#")), ""])
    if len(script) >= LONGEST_SCRIPT:
        raise BatonError("VAST_URL is too long to fit in a machine's start script.")
    return script
