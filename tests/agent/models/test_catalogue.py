import hashlib
import json
import random

import pydantic
import pytest

from baton_agent.errors import BatonError
from baton_agent.models import catalogue
from baton_agent.models.catalogue import Catalogue, Contents, Hasher, Holding, divide, unobtainable
from baton_agent.node.folder import StateFolder
from baton_contract.worker_pb2 import Extent, Manifest, Part
from tests.agent.models.fakes import Told, store_model


@pytest.mark.parametrize("seed", range(50))
def test_a_slices_pieces_are_exactly_the_bytes_of_its_parts(seed, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(catalogue, "PIECE_BYTES", generator.randint(1, 40))
    files = {name: generator.randbytes(generator.choice([0, 1, 100])) for name in "abc"}

    def extent():
        file = generator.choice("abc")
        start, end = sorted(generator.choices(range(len(files[file]) + 1), k=2))
        return Extent(file=file, start=start, end=end)

    common, *parts = (Part(extents=[extent() for _ in range(generator.randrange(5))]) for _ in range(5))
    spans = divide(Manifest(common_part=common, layer_parts=parts), {name: len(data) for name, data in files.items()})
    hashers = {name: Hasher(spans[name]) for name in files}
    for name, data in files.items():
        step = generator.randint(1, 60)
        for start in range(0, len(data), step):
            hashers[name].update(data[start : start + step])
    contents = Contents(Catalogue(layer_count=4, files={name: hashers[name].listing for name in files}).serialise())

    def places(extents):
        return {(each.file, offset) for each in extents for offset in range(each.start, each.end)}

    assert contents.size_bytes(range(len(contents.pieces))) == sum(map(len, files.values()))
    for piece in contents.pieces:
        assert 0 < piece.size_bytes <= catalogue.PIECE_BYTES
        assert piece.sha256 == hashlib.sha256(files[piece.file][piece.start : piece.end]).hexdigest()
    layers = range(*sorted(generator.sample(range(5), 2)))
    needed = contents.needed([layers])
    wanted = [extent for part in (common, *parts[layers.start : layers.stop]) for extent in part.extents]
    assert places(contents.pieces[number] for number in needed) == places(wanted)
    assert unobtainable([contents.holding(needed)], layers, 4) is None
    assert all(unobtainable([contents.holding(needed - {number})], layers, 4) for number in needed)


@pytest.mark.parametrize("extent", [Extent(file="a", end=11), Extent(file="b", end=1)])
def test_a_part_outside_the_files_is_refused(extent):
    with pytest.raises(BatonError, match="changed after it was inspected"):
        divide(Manifest(layer_parts=[Part(extents=[extent])]), {"a": 10})


@pytest.mark.parametrize(
    ("holdings", "words"),
    [
        ([], "layers 2-7"),
        ([Holding(), Holding(whole=True)], None),
        ([Holding(layers=(2, 3, 4)), Holding(layers=(4, 5, 6, 7))], None),
        ([Holding(layers=(0, 3, 4))], "layers 2, 5-7"),
        ([Holding(layers=(2, 3, 4, 5, 6))], "layer 7"),
    ],
)
def test_what_no_holding_has_is_put_into_words(holdings, words):
    adapter = pydantic.TypeAdapter(list[Holding])
    assert adapter.validate_json(adapter.dump_json(holdings)) == holdings
    assert unobtainable(holdings, range(2, 8), 10) == words


def test_a_release_whose_workers_read_other_bytes_lists_the_pieces_again(tmp_path):
    model = store_model(StateFolder(tmp_path), "alpha")
    path = model.path.parent / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"release": "0.0.1"}))
    assert not model.manifest.layer_parts
    again = Told(tmp_path / "models", model.manifest).get("alpha")
    listing = json.loads(path.read_text())["catalogue"]["files"]["weights"]
    assert again.digest != model.digest and again.content == model.content
    assert listing["checksums"] == hashlib.sha256((model.path / "weights").read_bytes()).hexdigest()
