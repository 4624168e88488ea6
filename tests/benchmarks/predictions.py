"""How near `baton plan`, given nothing but a config, comes to the speeds that one client then sees."""

import functools
import shutil
import statistics
import tempfile

from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.benchmarks.systems import Baton, Layout
from tests.benchmarks.works import DECODING, FIRST_TOKEN, conversation, long_question
from tests.models import GRANITE_MOE, SMOL, SMOL_LARGE, download

TOLERANCE = 0.3
SMOL_MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PLAIN = ("--no-speculation",)
SYSTEMS = {
    "small": Baton(SMOL, name="135M", flags=_PLAIN),
    "medium": Baton(SMOL_MEDIUM, name="360M", flags=_PLAIN),
    "large": Baton(SMOL_LARGE, name="1.7B", flags=_PLAIN),
    "quantised": Baton(SMOL_LARGE, "q4_k_m", name="1.7B Q4_K_M", flags=_PLAIN),
    "cache": Baton(SMOL, "q8_0", name="135M Q8_0 with a q8_0 cache", flags=(*_PLAIN, "--cache", "q8_0")),
    "eight-bit": Baton(SMOL_MEDIUM, "q8_0", name="360M Q8_0", flags=_PLAIN),
    "experts": Baton(GRANITE_MOE, name="Granite MoE 1B", flags=_PLAIN),
    "slices": Baton(
        SMOL_MEDIUM, name="360M on 2 nodes of one core", flags=_PLAIN, layout=Layout(2, one_core_each=True)
    ),
}


def _compare(system, options, serving):
    server = serving(system)
    server.ask(conversation("Hello.", "warm"), max_tokens=4)
    replies = [
        server.ask(
            conversation(long_question(options.count(500), number), "predictions", number),
            max_tokens=options.count(48),
            ignore_eos=True,
        )
        for number in options.each_round(3)
    ]
    predicted = _prediction(system, options, server.node, round(statistics.fmean(r.prompt_tokens for r in replies)))
    for what, metric, key in (("rate", DECODING, "tokens_per_s"), ("first token", FIRST_TOKEN, "first_token_s")):
        measured = statistics.median(rounds := [metric.of([reply]) for reply in replies])
        yield Figure(
            f"{system.name}: predicted {what}, against measured",
            f"{predicted[key]:.3g} / {measured:.3g} {metric.unit}",
            predicted[key] / measured,
            floor=1 - TOLERANCE,
            ceiling=1 + TOLERANCE,
            raw={"rounds": rounds, "prediction": predicted},
        )


def _prediction(system, options, node, prompt_tokens):
    _, _, *flags = system.deploy_arguments()
    flags += ["--quantize", system.quantisation] if system.quantisation else []
    with tempfile.TemporaryDirectory() as folder:
        config = shutil.copy(download(options.model(system.repository)) / "config.json", folder)
        plan = node.json("plan", config, *flags, "--prompt-tokens", prompt_tokens)
    # Equal nodes may come in either order.
    planned, deployed = (sorted(part["node"] for part in each["slices"]) for each in (plan, node.deployment()))
    assert planned == deployed
    (prediction,) = plan["predictions"]
    return prediction


ROWS = [Row(f"predictions/{name}", functools.partial(_compare, each), (each,)) for name, each in SYSTEMS.items()]
