"""Models of random bytes, put into a real store without a runtime to inspect them."""

import random
import tempfile
from pathlib import Path

from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, Extent, Footprint, Manifest, Part

MB = 10**6
LAYERS = 6
HEADER_BYTES = 100


class Told(Store):
    """A store that is told the manifest."""

    def __init__(self, folder, manifest):
        super().__init__(folder)
        self._manifest = manifest

    def inspect(self, path, name, progress):
        return self._manifest


def layer_bounds(layer, stored_layer_bytes):
    start = HEADER_BYTES + layer * stored_layer_bytes
    return start, start + stored_layer_bytes


def store_model(state, name, stored_layer_bytes=1000, *, for_cards=False):
    """Six layers. It needs 60 MB, and 6 MB for each 100 tokens of cache. Its content follows from its name.

    Its one file, `weights`, is a header that every slice needs, and then each layer in turn.
    """
    bounds = [layer_bounds(layer, stored_layer_bytes) for layer in range(LAYERS)]
    manifest = Manifest(
        format=FORMAT_SAFETENSORS,
        files=["weights"],
        max_context_tokens=4096,
        cpu=Footprint(layer_bytes=[10 * MB] * LAYERS, cache_bytes_per_token=[10_000] * LAYERS),
        common_part=Part(extents=[Extent(file="weights", end=HEADER_BYTES)]),
        layer_parts=[Part(extents=[Extent(file="weights", start=start, end=end)]) for start, end in bounds],
    )
    if for_cards:
        manifest.cuda.CopyFrom(manifest.cpu)
    generator = random.Random(name)
    with tempfile.TemporaryDirectory() as source:
        with Path(source, "weights").open("wb") as file:
            file.writelines(map(generator.randbytes, [HEADER_BYTES, *[stored_layer_bytes] * LAYERS]))
        return import_model(Told(state.models, manifest), Path(source), name)
