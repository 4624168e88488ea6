"""Arguments and options that several commands take."""

from typing import Annotated

import typer

from baton_agent.cache_type import CacheType
from baton_agent.replica_names import MOST_REPLICAS

Name = Annotated[str, typer.Argument(metavar="NAME", help="A model in the store.")]
Slices = Annotated[int | None, typer.Option(min=1, metavar="N", help="Workers to cut it across. Default: the fewest.")]
Context = Annotated[int | None, typer.Option(min=1, metavar="TOKENS", help="For each request. Default: what fits.")]
Parallel = Annotated[int | None, typer.Option(min=1, metavar="N", help="Requests run at once. Default: what fits.")]
Cache = Annotated[
    CacheType | None,
    typer.Option(case_sensitive=False, help="For a GGUF. q8_0 takes 53% of the memory, and is slower. Default: f16."),
]
Replicas = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=MOST_REPLICAS,
        metavar="N",
        help="Pipelines under the one name. By itself, it keeps a deployment's other options. Default: as now, or 1.",
    ),
]
Draft = Annotated[
    str | None, typer.Option(metavar="NAME", help="A small stored model of the same family, to guess with.")
]
Speculation = Annotated[bool, typer.Option(help="Guess tokens ahead, and check them, where that is quicker.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
