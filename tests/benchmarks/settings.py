"""Checks the peers' settings: each row races the one in use against the others that might be better on this CPU."""

from dataclasses import replace

from tests.benchmarks.race import Versus, row
from tests.benchmarks.serving import DEEP_LLAMA, DISTANT_RPC, LARGE_LLAMA_DRAFTED, QUANTISED_LLAMA_NGRAM, TWO_CORES_RPC
from tests.benchmarks.systems import SIXTEEN_BITS, LlamaServer
from tests.benchmarks.works import EDIT, LONG_PROMPT, decoding_after, eight_clients, one_client
from tests.models import SMOL

FLOOR = 0.95
PLAIN = LlamaServer(SMOL)


def _row(name, work, chosen, *alternatives):
    """An alternative is a system, or flags to add. The last of a repeated flag counts."""
    others = (
        replace(chosen, name=each, flags=(*chosen.flags, *each.split())) if isinstance(each, str) else each
        for each in alternatives
    )
    contests = (Versus(chosen, other, FLOOR) for other in others)
    return replace(row(f"settings/{name}", f"Settings of {chosen.name} ({name})", work, *contests), optional=True)


(_OTHER_TYPE,) = {"f16", "bf16"} - {SIXTEEN_BITS}
_GENERAL = (PLAIN, "--flash-attn off", "--kv-unified", replace(PLAIN, name=_OTHER_TYPE, quantisation=_OTHER_TYPE))
ROWS = [
    _row("one", one_client(64), *_GENERAL),
    _row("eight", eight_clients(32), *_GENERAL),
    _row("prompt", LONG_PROMPT, *_GENERAL),
    _row("context", decoding_after(4000), DEEP_LLAMA, "--flash-attn on"),
    _row(
        "draft",
        one_client(48),
        LARGE_LLAMA_DRAFTED,
        "--spec-draft-n-max 5",
        "--spec-draft-n-max 8 --spec-draft-p-min 0.5",
    ),
    _row("ngram", EDIT, QUANTISED_LLAMA_NGRAM, "--spec-ngram-simple-size-n 12 --spec-ngram-simple-size-m 48"),
    _row("two-cores", eight_clients(32), TWO_CORES_RPC, replace(TWO_CORES_RPC, name="a remote head", flags=())),
    _row("slow-link", one_client(48), DISTANT_RPC, replace(DISTANT_RPC, name="a remote head", flags=()), "--threads 1"),
]
