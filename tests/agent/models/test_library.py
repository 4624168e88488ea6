"""Copies between real nodes on loopback."""

import asyncio
import errno
import json
import mmap
import os
import shutil
import time
from dataclasses import replace

import pytest

from baton_agent.errors import BatonError
from baton_agent.models import copies, fetching, library, transfer
from baton_agent.models.catalogue import PIECE_BYTES
from baton_agent.models.files import stamp
from baton_agent.models.importing import import_model
from baton_agent.models.library import SERVICE, Holding
from baton_agent.models.sparse import free_range
from baton_agent.models.transfer import Request
from baton_agent.node.damage import Weights
from baton_contract import HOLES_FILE
from baton_contract.worker_pb2 import Extent, Manifest, Part
from tests.agent.mesh.cluster import in_cluster, until
from tests.agent.models.conftest import contents, fill_up
from tests.agent.models.fakes import HEADER_BYTES, LAYERS, MB, Told, layer_bounds, store_model
from tests.agent.models.shelves import another_process, shelves

LAYER_BYTES = 100_000
ALL = range(LAYERS)
CHATTER_BYTES = 3000  # Offers and a catalogue.


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(library, "RETRY_S", 0.05)
    monkeypatch.setattr(fetching, "PATIENCE_S", 0.1)


def expected(model, *slices, layer_bytes=LAYER_BYTES):
    """The weights, with zeros for all that these slices do not need."""
    whole = (model.path / "weights").read_bytes()
    wanted = bytearray(whole[:HEADER_BYTES].ljust(len(whole), b"\0"))
    for start, end in (layer_bounds(layer, layer_bytes) for layers in slices for layer in layers):
        wanted[start:end] = whole[start:end]
    return wanted


def weights(folder):
    return (folder / "weights").read_bytes()


def layers_received(shelf, layer_bytes=LAYER_BYTES):
    count, chatter_bytes = divmod(sum(shelf.received), layer_bytes)
    assert chatter_bytes < CHATTER_BYTES
    shelf.received.clear()
    return count


def spoil(path, layer=2, layer_bytes=LAYER_BYTES):
    """As a failing disk does it, leaving the file's time alone."""
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(layer_bounds(layer, layer_bytes)[0] + 5)
        file.write(b"spoilt")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


async def waiting(shelf, model, layers, words):
    await until(lambda: words in (shelf.library.waiting_for(model.digest, layers) or ""))


@in_cluster
async def test_a_node_receives_only_its_slice_and_later_only_what_it_lacks(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    assert await a.obtain(model, range(2), b) == model.path
    assert (await a.library.holding(model.digest), await b.library.holding(model.digest)) == (Holding(True), Holding())

    folder = await b.obtain(model, range(2, 4), a)
    total_bytes = HEADER_BYTES + 2 * LAYER_BYTES
    assert (weights(folder), layers_received(b)) == (expected(model, range(2, 4)), 2)
    assert (folder / "weights").stat().st_blocks * 512 < 3 * LAYER_BYTES
    assert (b.reports[0], b.reports[-1]) == ((0, total_bytes), (total_bytes, total_bytes))
    assert b.reports == sorted(b.reports)
    assert await b.library.holding(model.digest) == Holding(layers=(2, 3))

    b.restart()
    assert await b.obtain(model, range(3, 4)) == folder
    await b.obtain(model, ALL, a)
    assert (weights(folder), layers_received(b)) == (weights(model.path), 4)
    assert await b.library.holding(model.digest) == Holding(whole=True)

    for shelf in (a, b, b):
        await shelf.library.discard(model.digest)
    assert (list(b.copies.iterdir()), await b.library.holding(model.digest)) == ([], Holding())
    assert a.store.get("alpha") == model


@pytest.mark.usefixtures("inspected")
@in_cluster
async def test_a_model_with_no_parts_is_copied_whole(cluster, source):
    a, b = await shelves(cluster, "ab")
    os.truncate(source / "model.safetensors", PIECE_BYTES + 1)
    (source / "empty.json").touch()
    model = import_model(a.store, source)
    assert contents(await b.obtain(model, range(1), a)) == contents(model.path) | {".holes": b""}


@in_cluster
async def test_a_slice_is_gathered_from_partial_copies_and_waits_for_what_nobody_has(cluster):
    a, b, c, d = await shelves(cluster, "abcd")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    await b.obtain(model, range(2), a)
    await c.obtain(model, range(4, 6), a)
    copying = asyncio.create_task(d.obtain(model, range(1, 5), b, c))
    await waiting(d, model, range(1, 5), "no node that is alive has layers 2-3")
    await c.obtain(model, range(2, 4), a)
    assert weights(await copying) == expected(model, range(1, 5))
    assert d.library.waiting_for(model.digest, range(1, 5)) is None


@in_cluster
async def test_slices_obtained_at_once_fetch_each_piece_once_beside_a_worker(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    with (await b.obtain(model, range(1), a) / "weights").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    folders = await asyncio.gather(*(b.obtain(model, layers, a) for layers in (range(4), range(2, 6), range(2, 6))))
    assert ([weights(folder) for folder in folders], layers_received(b)) == ([weights(model.path)] * 3, LAYERS)
    assert mapped[:] == weights(model.path)


@in_cluster
async def test_a_copy_that_is_discarded_while_it_is_being_made_leaves_nothing(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha")
    a.slices = [range(2)]
    copying = asyncio.create_task(b.obtain(model, ALL, a))
    await waiting(b, model, ALL, "layers 2-5")
    await b.library.discard(model.digest)
    with pytest.raises(BatonError, match="was discarded"):
        await copying
    assert list(b.copies.iterdir()) == []


@in_cluster
async def test_a_copy_that_was_damaged_on_disk_is_repaired_with_only_the_damaged_pieces(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    folder = await b.obtain(model, ALL, a)
    b.received.clear()
    for restarts in (False, True):
        for damage, lost_layers in [
            ((folder / "weights").touch, 0),
            (lambda: spoil(folder / "weights"), 1),
            (lambda: os.truncate(folder / "weights", 4 * LAYER_BYTES), 3),
            (lambda: os.truncate(folder / "weights", 9 * LAYER_BYTES), 0),
            ((folder / "weights").unlink, LAYERS),
            (lambda: (folder.parent / "catalogue.json").write_text("{"), 0),
            (lambda: shutil.rmtree(b.copies), LAYERS),
        ]:
            damage()
            if restarts:
                b.restart()
            assert (weights(await b.obtain(model, ALL, a)), layers_received(b)) == (weights(model.path), lost_layers)


@in_cluster
async def test_damage_stays_in_doubt_until_its_own_layer_is_wanted_and_is_never_passed_on(cluster):
    a, b, c = await shelves(cluster, "abc")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    folder = await b.obtain(model, ALL, a)
    spoil(folder / "weights")
    await b.obtain(model, range(2))
    b.restart()
    copying = asyncio.create_task(c.obtain(model, range(1, 4), b))
    await waiting(c, model, range(1, 4), "no node that is alive has layer 2")
    assert await b.library.holding(model.digest) == Holding(layers=(0, 1, 3, 4, 5))
    await b.obtain(model, ALL, a)
    assert weights(await copying) == expected(model, range(1, 4))


@in_cluster
async def test_a_corrupt_source_is_named_and_another_is_used_if_there_is_one(cluster):
    a, b, c = await shelves(cluster, "abc")
    model, twin = (store_model(shelf.state, "alpha", LAYER_BYTES) for shelf in (a, b))
    assert model.digest == twin.digest != store_model(a.state, "beta", LAYER_BYTES).digest
    spoil(model.path / "weights")
    with pytest.raises(BatonError, match="weights on a failed its checksum, and no other node has"):
        await c.obtain(model, ALL, a)
    assert b"spoilt" not in weights(c.copies / model.digest / "files")
    spoil(twin.path / "weights", layer=4)
    right = store_model(c.state, "alpha", LAYER_BYTES)
    right_weights = weights(right.path)
    c.store.remove("alpha")
    assert weights(await c.obtain(model, ALL, a, b)) == right_weights


@in_cluster
async def test_a_peer_cannot_pass_off_another_model_under_a_digest(cluster):
    a, b = await shelves(cluster, "ab")
    model, other = store_model(a.state, "alpha"), store_model(a.state, "beta")
    a.mesh.serve(
        SERVICE,
        lambda stream: transfer.answer(
            stream, lambda _: a.library._source(other.digest), lambda *_: None, transfer.Pace()
        ),
    )
    with pytest.raises(BatonError, match="the list of pieces on a failed its checksum"):
        await b.obtain(model, ALL, a)
    assert not b.copies.exists()


@in_cluster
async def test_a_peer_is_given_only_the_layers_that_it_is_permitted(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    a.slices = []
    copying = asyncio.create_task(b.obtain(model, range(2, 5), a))
    await waiting(b, model, range(2, 5), "b has not been given")
    a.slices = [range(2, 4)]
    await waiting(b, model, range(2, 5), "layer 4")
    copying.cancel()
    assert weights(b.copies / model.digest / "files") == expected(model, range(2, 4))
    for request, words in [
        (Request(wants="pieces", digest=model.digest, pieces=[5]).model_dump_json(), "has not been given"),
        (Request(wants="pieces", digest=model.digest, pieces=[-3]).model_dump_json(), "has not been given"),
        (Request(wants="offer", digest="../models").model_dump_json(), "not a model's digest"),
        (json.dumps({"wants": "something new"}), "same release"),
    ]:
        with pytest.raises(BatonError, match=words):
            async with b.mesh.open(a.id, SERVICE) as stream:
                await stream.send(request.encode())
                await stream.receive()


@in_cluster
async def test_a_broken_stream_and_a_silent_peer_cost_no_piece_twice(cluster):
    a, b, c = await shelves(cluster, "abc")
    model = store_model(a.state, "alpha", 3 * MB)
    c.mesh.serve(SERVICE, lambda stream: stream.broken())
    breaks = [4 * MB]

    def progress(done_bytes, total_bytes):
        if breaks and done_bytes > breaks[0]:
            b.mesh.drop(a.id, f"the link broke after {breaks.pop()} bytes")

    assert weights(await b.obtain(model, ALL, c, a, progress=progress)) == weights(model.path)
    assert not breaks
    assert sum(b.received) < (LAYERS + 1) * 3 * MB


@in_cluster
async def test_a_source_that_stalls_or_dies_is_named(cluster, monkeypatch):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha")
    a.mesh.serve(SERVICE, lambda stream: stream.broken())
    alive = [a.id]
    copying = asyncio.create_task(b.library.obtain(model.digest, ALL, lambda: alive, lambda *_: None))
    await waiting(b, model, ALL, "layers 0-5 cannot be copied yet: a has yet to answer")
    alive.clear()
    await waiting(b, model, ALL, "a stopped answering")
    monkeypatch.setattr(transfer, "STALL_S", 0.1)
    alive.append(a.id)
    await waiting(b, model, ALL, "a sent nothing for 0.1 s")
    copying.cancel()


@in_cluster
async def test_a_copy_resumes_after_kill_9_without_fetching_again_what_was_held(cluster):
    (a,) = await shelves(cluster, "a")
    model, root = store_model(a.state, "alpha", LAYER_BYTES), cluster.root / "other"
    stored, sent, may_go_on = a.library._source(model.digest), [], asyncio.Event()

    class Slow:
        contents, held = stored.contents, stored.held

        def read(self, number):
            while number == 4 and not may_go_on.is_set():
                time.sleep(0.01)
            sent.append(number)
            return stored.read(number)

    def recorded():
        ledger = root / "copies" / model.digest / "ledger.json"
        return ledger.exists() and json.loads(ledger.read_text())["held"] == [[0, 4]]

    a.mesh.serve(SERVICE, lambda stream: transfer.answer(stream, lambda _: Slow(), lambda *_: None, a.library.pace))
    invite = await a.mesh.invite()
    process = await another_process(root, invite, model.digest, LAYERS)
    try:
        await until(recorded)
    finally:
        process.kill()
        await process.wait()
        may_go_on.set()
    # What a write that was cut short leaves behind.
    spoil(root / "copies" / model.digest / "files/weights", layer=3)
    process = await another_process(root, invite, model.digest, LAYERS)
    assert (await process.communicate())[0].endswith(b"done\n")
    assert weights(root / "copies" / model.digest / "files") == weights(model.path)
    assert [sent.count(number) for number in range(4)] == [1] * 4


@in_cluster
async def test_a_full_disk_is_named_before_and_during_a_copy_which_then_resumes(cluster, small_store):
    a, b = await shelves(cluster, "ab")
    model, disk = store_model(a.state, "alpha", 2 * MB), small_store.folder.parent
    b.copies = disk / "copies"
    b.restart()
    with pytest.raises(BatonError, match=r"Not enough disk space.*needs 13.1 MB"):
        await b.obtain(model, ALL, a)
    assert layers_received(b, 2 * MB) == 0

    def fill(done_bytes, total_bytes):
        if done_bytes >= 5 * MB:  # by now the first layer has been written, and the last has not
            fill_up(disk)

    with pytest.raises(BatonError, match=r"disk that holds .* is full"):
        await b.obtain(model, range(3), a, progress=fill)
    (disk / "filler").unlink()
    b.received.clear()
    folder = await b.obtain(model, range(3), a)
    assert weights(folder) == expected(model, range(3), layer_bytes=2 * MB)
    assert layers_received(b, 2 * MB) in (1, 2)
    fill_up(disk)
    b.restart()
    assert await b.obtain(model, range(3)) == folder
    await b.library.discard(model.digest)
    assert list(b.copies.iterdir()) == []
    with pytest.raises(BatonError, match=r"Not enough disk space.*needs 13.1 MB"):
        await b.library.gather(model.digest, disk / "whole", lambda: [a.id], lambda *_: None)
    assert not list(disk.glob("whole/*/files/weights"))


@in_cluster
async def test_a_copy_that_resumes_needs_no_second_room_for_what_it_wrote_but_never_recorded(cluster, small_store):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", 2 * MB)
    b.copies = small_store.folder.parent / "copies"
    b.restart()
    folder = await b.obtain(model, range(3), a)
    (folder.parent / "ledger.json").unlink()  # As after a crash before the first save.
    b.restart()
    with pytest.raises(BatonError, match=r"Not enough disk space.*needs 7.0\d MB"):
        await b.obtain(model, ALL, a)
    assert weights(await b.obtain(model, range(3), a)) == expected(model, range(3), layer_bytes=2 * MB)


@in_cluster
async def test_a_damaged_stored_model_is_an_error_and_checking_one_stops_when_cancelled(cluster):
    (a,) = await shelves(cluster, "a")
    model = store_model(a.state, "alpha")
    # A terabyte that has to be hashed again.
    record = json.loads((model.path.parent / "record.json").read_text())
    record["files"]["weights"]["size_bytes"] = 10**12
    (model.path.parent / "record.json").write_text(json.dumps(record))
    with pytest.raises(BatonError, match="is damaged: weights has 6,100 bytes"):
        await a.obtain(model, ALL)
    os.truncate(model.path / "weights", 10**12)
    checking = asyncio.create_task(a.obtain(model, ALL))
    await until(lambda: a.reports)
    checking.cancel()
    await cluster.close()
    await asyncio.get_running_loop().shutdown_default_executor()
    assert a.reports[-1][0] < 10**10


@in_cluster
async def test_freed_layers_become_holes_that_are_declared_and_fetched_again_and_the_rest_stay(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    folder = await b.obtain(model, ALL, a)
    assert await b.library.free(model.digest, lambda: {0, 3, 4}) == 3 * LAYER_BYTES
    assert weights(folder) == expected(model, range(1, 3), range(5, 6))
    assert 512 * (folder / "weights").stat().st_blocks < 3.3 * LAYER_BYTES
    holes = [(each.start, each.end) for each in Part.FromString((folder / HOLES_FILE).read_bytes()).extents]
    assert holes == [layer_bounds(0, LAYER_BYTES), (HEADER_BYTES + 3 * LAYER_BYTES, HEADER_BYTES + 5 * LAYER_BYTES)]

    b.restart()
    share = b.library.share(model.digest)
    assert (share.layers, share.is_sure, layers_received(b)) == ({1, 2, 5}, True, LAYERS)
    spoil(folder / "weights")
    assert not b.library.share(model.digest).is_sure
    await b.library.settle_doubts(model.digest)
    assert b.library.share(model.digest) == replace(share, layers={1, 5})

    stuck = asyncio.create_task(b.obtain(model, range(2)))
    await waiting(b, model, range(2), "no node")
    await b.library.free(model.digest, lambda: {*ALL})
    assert b.library.share(model.digest).layers == {1}
    stuck.cancel()
    assert weights(await b.obtain(model, ALL, a)) == weights(model.path)


@in_cluster
async def test_layers_whose_freeing_failed_halfway_are_fetched_again(cluster, monkeypatch):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    await b.obtain(model, ALL, a)

    def fail_halfway(descriptor, start, end):
        free_range(descriptor, start, (start + end) // 2)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(copies, "free_range", fail_halfway)
    with pytest.raises(BatonError, match="is full"):
        await b.library.free(model.digest, lambda: {3})
    assert weights(await b.obtain(model, ALL, a)) == weights(model.path)


@in_cluster
async def test_a_stored_file_that_was_touched_counts_only_for_the_layers_that_are_still_right(cluster):
    (a,) = await shelves(cluster, "a")
    model = store_model(a.state, "alpha", LAYER_BYTES)

    async def touched(time_s):
        os.utime(model.path / "weights", (time_s, time_s))
        assert not a.library.share(model.digest).is_intact
        await a.library.settle_doubts(model.digest)
        share = a.library.share(model.digest)
        return share.is_intact, share.layers, a.library.unsound_layers(model.digest, model.path)

    assert await touched(1) == (True, {*ALL}, set())
    spoil(model.path / "weights")
    assert await touched(2) == (False, {*ALL} - {2}, {2})
    (model.path / "weights").unlink()  # which does not disturb a worker
    assert (a.library.share(model.digest).layers, a.library.unsound_layers(model.digest, model.path)) == (set(), set())


@in_cluster
async def test_decay_in_a_store_is_found_and_remembered_and_only_the_damaged_layer_is_fetched(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    right = weights(model.path)
    await b.obtain(model, range(2, 3), a)
    spoil(model.path / "weights")
    await a.library.recheck(model.digest)
    assert a.library.unsound_layers(model.digest, model.path) == {2}

    a.restart()
    with pytest.raises(BatonError, match="is damaged: weights has changed"):
        await a.obtain(model, ALL)
    folder = await a.obtain(model, ALL, b)
    assert (weights(folder), layers_received(a), a.library.unsound_layers(model.digest, folder)) == (right, 1, set())
    await b.library.discard(model.digest)
    assert weights(await b.obtain(model, ALL, a)) == right


@in_cluster
async def test_decay_in_a_copy_is_found_and_remembered(cluster, monkeypatch):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    monkeypatch.setattr(copies, "stamp", lambda path: stamp(path)[:2])  # no write can leave a file's ctime alone
    folder = await b.obtain(model, ALL, a)
    spoil(folder / "weights")
    assert b.library.share(model.digest).is_sure
    await b.library.recheck(model.digest)
    b.restart()
    assert b.library.unsound_layers(model.digest, folder) == {2}
    assert weights(await b.obtain(model, ALL, a)) == weights(model.path)


@in_cluster
async def test_weights_that_were_loaded_stay_at_fault_though_a_spare_has_mended_their_copy(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    folder = await b.obtain(model, ALL, a)
    damaged, other = (Weights.at(folder, model.digest, layers) for layers in (range(3), range(3, 6)))
    spoil(folder / "weights")
    assert await b.library.add_spare(model.digest, ALL, lambda: [a.id])
    assert weights(folder) == weights(model.path)
    assert "the weights of layer 2 have changed" in damaged.fault(b.library)
    assert other.fault(b.library) is None
    assert Weights.at(folder, model.digest, ALL).fault(b.library) is None


@in_cluster
async def test_a_whole_model_is_gathered_only_if_every_byte_is_held_somewhere(cluster):
    a, b, c = await shelves(cluster, "abc")
    first = store_model(a.state, "alpha", LAYER_BYTES)
    parts = [Part(extents=[Extent(file="weights", start=n * LAYER_BYTES, end=(n + 1) * LAYER_BYTES)]) for n in ALL]
    manifest = Manifest(files=["weights"], cpu=first.manifest.cpu, layer_parts=parts)
    model = import_model(Told(a.state.models, manifest), first.path, "beta")
    await b.obtain(model, range(3), a)

    def gather(*sources):
        return c.library.gather(model.digest, cluster.root / "whole", lambda: [s.id for s in sources], lambda *_: None)

    with pytest.raises(BatonError, match="holds layers 3-5 of the model"):
        await gather(b)
    await c.obtain(model, range(3, 6), a)
    with pytest.raises(BatonError, match=r"holds 100 \w+ of weights that no slice reads"):
        await gather(b)
    assert not (cluster.root / "whole").exists()
    c.received.clear()
    assert weights(await gather(a, b)) == weights(model.path)
    assert sum(c.received) // LAYER_BYTES == 3


@in_cluster
async def test_a_gathering_that_was_interrupted_resumes_and_trusts_nothing_that_changed_meanwhile(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)

    def interrupt(done_bytes, _):
        if done_bytes > 4.5 * LAYER_BYTES:
            raise InterruptedError

    def gather(progress):
        return b.library.gather(model.digest, cluster.root / "whole", lambda: [a.id], progress)

    def saved():
        return copies.Copies(cluster.root / "whole").find(model.digest).held()

    with pytest.raises(InterruptedError):
        await gather(interrupt)
    await until(lambda: len(saved()) == 5)  # the header and four layers
    spoil(cluster.root / "whole" / model.digest / "files/weights", 1)
    b.received.clear()
    assert weights(await gather(lambda *_: None)) == weights(model.path)
    assert layers_received(b) == 3


@in_cluster
async def test_a_model_that_another_build_imports_again_still_answers_to_its_old_digest(cluster):
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    uncut = Manifest(format=model.manifest.format, files=["weights"], cpu=model.manifest.cpu)
    again = import_model(Told(a.state.models, uncut), shutil.copytree(model.path, a.state.root / "again"), "alpha")
    assert again.digest != model.digest and a.library.share(model.digest).is_intact
    assert weights(await b.obtain(model, range(2), a)) == expected(model, range(2))


@in_cluster
async def test_a_spare_is_held_back_by_work_at_either_end_and_a_slices_copy_is_not(cluster, monkeypatch):
    monkeypatch.setattr(transfer, "BESIDE_WORK_BYTES_PER_S", 1)
    a, b = await shelves(cluster, "ab")
    model = store_model(a.state, "alpha", LAYER_BYTES)
    assert await b.library.add_spare(model.digest, range(1), lambda: [a.id])
    for busy, layers in ((a, range(1, 3)), (b, range(3, 5))):
        a.library.pace, b.library.pace = (transfer.Pace(lambda busy=busy, each=each: each is busy) for each in (a, b))
        spare = asyncio.create_task(b.library.add_spare(model.digest, layers, lambda: [a.id]))
        assert not (await asyncio.wait([spare], timeout=0.5))[0]
        await b.obtain(model, layers, a)
        assert await spare is False
