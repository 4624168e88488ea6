"""How well bulk fills a link, and what it does to probes.

python -m tests.network.measure_link MEGABITS ROUND_TRIP_MS [LOSS] [SECONDS]
"""

import statistics
import sys
import tempfile

from tests.network.harness import Network, Shape
from tests.network.mesh_node import Remote


def main(megabits, round_trip_ms, loss=0.0, seconds=12):
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        shape = Shape(delay_ms=round_trip_ms / 2, loss=loss, megabits_per_s=megabits)
        near = Remote(network.host("near"), f"{folder}/near")
        far = Remote(network.host("far", shape=shape), f"{folder}/far", near.invite())
        far.echoes("near", 1)
        result = near.flood("far", int(seconds))
    trips_ms = [1000 * trip_s for trip_s in result["trips_s"]]
    print("Mbit/s in each second:", *result["megabits"])
    print(f"Probes: median {statistics.median(trips_ms):.0f} ms, longest {max(trips_ms):.0f} ms")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
