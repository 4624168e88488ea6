import hashlib
import json
import random

import pytest

from baton_agent.errors import BatonError
from baton_agent.models.parcel import FAT32_LIMIT_BYTES, Origin, Parcel, make_item, make_parcel

SUM = "ab" * 32


def parcel_of(sizes, part_bytes, name="m"):
    return make_parcel(name, ".", [make_item(file, size, SUM) for file, size in sizes.items()], None, part_bytes)


def test_parts_keep_to_their_size_and_hold_every_byte_once():
    generator = random.Random(0)
    for _ in range(200):
        sizes = {
            f"{number}{'é' * generator.choice([0, 40, 100])}": generator.choice([0, 512, generator.randrange(60_000)])
            for number in range(generator.randint(1, 12))
        }
        limit_bytes = generator.randrange(12_000, 40_000)
        parts = parcel_of(sizes, limit_bytes).parts
        assert all(part.size_bytes <= limit_bytes for part in parts)
        assert all(part.size_bytes > limit_bytes - 4096 for part in parts[:-1])
        reached = {}
        for piece in (piece for part in parts for piece in part.pieces):
            assert piece.start == reached.get(piece.item.name, 0)
            reached[piece.item.name] = piece.end
        assert reached == sizes


def test_a_70b_model_fits_fat32_in_few_parts():
    parts = parcel_of({"model.gguf": 141 * 10**9}, FAT32_LIMIT_BYTES).parts
    assert len(parts) == 33 and max(part.size_bytes for part in parts) <= FAT32_LIMIT_BYTES


@pytest.mark.parametrize(("size_bytes", "part_bytes"), [(10, 0), (10, 3000), (10**12, 10**6)])
def test_parts_that_are_too_small_are_refused(size_bytes, part_bytes):
    with pytest.raises(BatonError, match="Give a larger --part-size"):
        parcel_of({"a": size_bytes}, part_bytes)


def test_the_bytes_of_format_1_never_change():
    items = [make_item("é" * 90, 10**10, SUM), make_item("b", 3, SUM)]
    parcel = make_parcel("m", "b", items, Origin(repository="o/m", commit="c", gguf=None), 9 * 10**9)
    digest = hashlib.sha256()
    for part in parcel.parts:
        for segment in [*part.segments, part.ending([SUM] * len(part.pieces))]:
            digest.update(segment if isinstance(segment, bytes) else f"{segment.start}-{segment.end}".encode())
    assert digest.hexdigest()[:16] == "e189ea19f74b8237"


def described(**changes):
    item = {"name": "a", "size_bytes": 1, "sha256": SUM} | changes.pop("item", {})
    description = {"version": 1, "name": "m", "entry": ".", "items": [item], "origin": None, "part_bytes": None}
    return json.dumps(description | changes).encode()


@pytest.mark.parametrize(
    "text",
    [
        *(described(item={"name": name}) for name in ("../a", "/tmp/a", "a/../../b", "..", ".holes", "", "a\n", "a\0")),
        *(described(item={"name": name}) for name in ("a/b/c", ".a/b", "a/", "a/..")),
        described(items=[{"name": name, "size_bytes": 1, "sha256": SUM} for name in ("a", "a/b")]),
        *(described(name=name) for name in ("..", "a/b", "")),
        *(described(entry=entry) for entry in ("..", "/etc", "b")),
        described(item={"size_bytes": -1}),
        described(items=[]),
        described(items=2 * json.loads(described())["items"]),
        b"[]",
        b"[" * 100_000,
    ],
    ids=lambda text: hashlib.sha256(text).hexdigest()[:6],
)
def test_a_description_that_could_reach_outside_one_model_is_refused(text):
    assert Parcel(described()).name == "m"
    with pytest.raises(BatonError, match="not one that Baton writes"):
        Parcel(text)


def test_a_newer_format_is_refused_as_such():
    with pytest.raises(BatonError, match=r"newer Baton \(format 2"):
        Parcel(b'{"version": 2}')
