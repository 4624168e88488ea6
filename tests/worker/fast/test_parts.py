from itertools import combinations

import numpy as np
import pytest

from baton_contract import HOLES_FILE
from baton_contract.worker_pb2 import Row
from baton_worker.engine.backend import ModelError
from baton_worker.fast.inspection import inspect
from baton_worker.holes import joined
from tests.parity.fast_architectures import ARCHITECTURES
from tests.parity.fast_models import LAYERS, WIDTH, load_slice

SLICES = [range(*bounds) for bounds in combinations(range(LAYERS + 1), 2)]


def copy_for(path, layers, folder):
    """Like an agent's copy, but the holes read as NaN. Returns the share of the bytes that it holds."""
    manifest, holes, held_bytes, all_bytes = inspect(path), [], 0, 0
    extents = [
        extent
        for part in (manifest.common_part, *manifest.layer_parts[layers.start : layers.stop])
        for extent in part.extents
    ]
    folder.mkdir()
    for name in manifest.files:
        content = np.fromfile(path.parent / name, np.uint8)
        is_hole = np.ones(len(content), bool)
        for extent in extents:
            is_hole[extent.start : extent.end] &= extent.file != name
        content[is_hole] = 0xFF
        content.tofile(folder / name)
        edges = np.flatnonzero(np.diff(is_hole, prepend=False, append=False))
        holes += [(name, start, end) for start, end in edges.reshape(-1, 2)]
        held_bytes, all_bytes = held_bytes + (~is_hole).sum(), all_bytes + len(content)
    (folder / HOLES_FILE).write_bytes(joined(holes).SerializeToString())
    return held_bytes / all_bytes


def output(path, layers):
    hidden = np.linspace(-1, 1, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH) if layers.start else None
    return load_slice(path, layers, LAYERS).slice.forward([Row(tokens=[5, 9], outputs=1)], hidden)


@pytest.mark.parametrize(("name", "part_tensors"), [("llama", 0), ("granite", 11)], ids=["one file", "tied, in parts"])
def test_a_copy_of_a_slices_parts_serves_that_slice_and_refuses_any_that_reaches_further(tmp_path, name, part_tensors):
    path = ARCHITECTURES[name].write(tmp_path / "model", quantised=True, part_tensors=part_tensors)
    expected = {layers: output(path, layers) for layers in SLICES}
    for copied in (range(1), range(1, 3), range(3, 4), range(LAYERS)):
        copy = tmp_path / str(copied) / path.name
        share = copy_for(path, copied, copy.parent)
        assert share == 1 if len(copied) == LAYERS else share < 0.55
        for layers in SLICES:
            if set(layers) <= set(copied):
                np.testing.assert_array_equal(output(copy, layers), expected[layers])
            else:
                with pytest.raises(ModelError, match="never copied"):
                    output(copy, layers)
