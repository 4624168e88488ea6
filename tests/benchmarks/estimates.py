"""How near the planner's estimates come to what workers hold."""

from tests.benchmarks.report import Figure
from tests.memory import peaks_with_the_cache_full


def compare(model, label, slice_counts):
    for slices in slice_counts:
        peaks = peaks_with_the_cache_full(model, slices=slices, context=1024, parallel=2)
        for number, (peak, estimate) in enumerate(peaks, 1):
            measured = f"{peak / 1e9:.2f} / {estimate / 1e9:.2f} GB"
            name = f"peak memory against the estimate: {label}, slice {number} of {slices}"
            yield Figure(name, measured, peak / estimate, floor=1 / 1.2, ceiling=1)
