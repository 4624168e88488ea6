"""How near the planner's estimates come to what workers hold."""

import functools

from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.gguf_models import convert
from tests.memory import peaks_with_the_cache_full
from tests.models import SMOL_LARGE, download


def _compare(quantisation, slices, options, _):
    repository = options.model(SMOL_LARGE)
    model = convert(repository, quantisation.lower()) if quantisation else download(repository)
    peaks = peaks_with_the_cache_full(model, slices=slices, context=options.count(1024), parallel=2)
    for number, (peak, estimate) in enumerate(peaks, 1):
        measured = f"{peak / 1e9:.2f} / {estimate / 1e9:.2f} GB"
        name = f"peak memory against the estimate: {quantisation or '16-bit'}, slice {number} of {slices}"
        yield Figure(name, measured, peak / estimate, floor=1 / 1.2, ceiling=1)


ROWS = [
    Row("estimates/whole", functools.partial(_compare, None, 1)),
    Row("estimates/slices", functools.partial(_compare, None, 3)),
    Row("estimates/gguf", functools.partial(_compare, "Q4_K_M", 1)),
]
