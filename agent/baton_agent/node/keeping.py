"""Makes this node's spare copies, and deletes the copies that nothing needs. It takes no coordinator.

Layers of a deployed model are deleted only on the other members' word, asked for after this node has stopped counting
its own. So whatever each of two nodes believes, they cannot each delete a layer on the strength of the other's.
"""

import asyncio
import contextlib
import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NoReturn

from baton_agent.coordinator import awaiting, spares
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Listing, Listings, SliceTask
from baton_agent.coordinator.removal import models_of_jobs
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.membership.effects import State
from baton_agent.mesh.roster import Role
from baton_agent.models.catalogue import runs_of
from baton_agent.models.copies import Copy
from baton_agent.models.library import Library, Share
from baton_agent.models.store import Store
from baton_agent.models.summary import summarise
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from baton_agent.node.shortfalls import COPIES_VIEW, View, copies_view
from baton_agent.node.stock import ANSWER_S, KEPT, STOCK, Origin, Picture, Stock, uses
from baton_agent.sizes import format_bytes
from baton_agent.waiting import race
from baton_contract import RELEASE

log = logging.getLogger(__name__)

SOON_S = 2.0
AT_REST_S = 60.0
UNUSED_S = 15.0
"""What falls out of use is kept for this long, and then for as long as it would take to fetch again."""
REBUILT_S = 24 * 3600.0
"""The same for a deployment that was rebuilt, since the next deploy gives the nodes their old slices back."""
MISSING_S = 3600.0
"""Nothing is deleted until a member that gives no answer has given none for this long."""
# The cluster is looked at again after each batch.
_BATCH_BYTES = 512 << 20
_LONGEST_REST_S = 600.0


def disk_usage(state: StateFolder) -> tuple[int, int]:
    """The free bytes, and the margin, of the volume that the copies are on."""
    usage = shutil.disk_usage(state.copies if state.copies.exists() else state.root)
    return usage.free, spares.margin_bytes(usage.total)


class Keeper:
    def __init__(
        self, cluster: Cluster, state: StateFolder, library: Library, tasks: Callable[[], Iterable[SliceTask]]
    ) -> None:
        """`tasks` are those of this node's workers, including any that are on their way out."""
        self.yielding_bytes = 0  # what would give way to a slice, as of the last look
        self._cluster, self._state, self._library, self._tasks = cluster, state, library, tasks
        self._listings = Listings(cluster)
        self._is_member = cluster.mesh.node.role is Role.MEMBER
        self._deleting = asyncio.Lock()
        # When each member was first missed, each model first seen deployed, and some layers of each first unused.
        self._missed_s: dict[str, float] = {}
        self._seen_s: dict[str, float] = {}
        self._unused_s: dict[tuple[str, frozenset[int]], float] = {}
        self._problem: str | None = None
        self._rest_s, self._rests_until_s = 0.0, 0.0  # after a failure it offers no room, so another member steps in
        self._complaint: str | None = None
        STOCK.serve(cluster.mesh, self._stock)
        KEPT.serve(cluster.mesh, lambda _: asyncio.to_thread(self._kept))
        COPIES_VIEW.serve(cluster.mesh, self._view)

    async def run(self) -> NoReturn:
        """Any change in the listings or the membership ends what it is doing, and starts every wait afresh."""
        while True:
            self._unused_s = {}
            await race(self._until_changed(self._situation()), self._work())

    async def give_way(self, needed_bytes: int) -> bool:
        """Frees this much for a slice, if that takes no layer's last copy. Whether it freed anything."""
        try:
            return await self._give_way(needed_bytes)
        except BatonError as error:  # the slice is then short of space, and may move: it has not failed
            self._complain(error)
            return False

    async def _give_way(self, needed_bytes: int) -> bool:
        picture, copies = await self._look()
        chosen: dict[str, set[int]] = {}
        for least in (spares.COPIES, 1):
            for digest, copy in copies.items():
                for layer in sorted(self._dispensable(picture, copy, least)):
                    if needed_bytes > sum(_freed_bytes(picture, copies[key], some) for key, some in chosen.items()):
                        chosen.setdefault(digest, set()).add(layer)
        if needed_bytes > sum(_freed_bytes(picture, copies[digest], layers) for digest, layers in chosen.items()):
            return False
        why = "a slice needs the space"
        return any([await self._delete(copies[digest], layers, 1, why) for digest, layers in chosen.items()])

    async def _until_changed(self, situation: object) -> None:
        await self._cluster.changes.until(lambda: self._situation() != situation)

    def _situation(self) -> tuple[str, list[str]]:
        return self._outlook(), self._cluster.present()

    def _outlook(self) -> str:
        listed = sorted(
            (name, [each.id for each in own.placements], [each.deploy for each in own.adapters], _is_changing(own))
            for name, own in self._listings.all().items()
        )
        return hashlib.sha256(repr((RELEASE, self._cluster.reign, listed)).encode()).hexdigest()

    async def _work(self) -> None:
        while True:
            pause_s = AT_REST_S
            try:
                pause_s = await self._round()
                self._complaint = None
            except (BatonError, OSError) as error:
                self._complain(error)
            except Exception:
                log.exception("This is a fault in Baton, in looking after the copies of models:")
            await asyncio.sleep(pause_s)

    def _complain(self, error: Exception) -> None:
        if str(error) != self._complaint:
            log.warning("This node's copies of models cannot be looked after for now. %s", error)
        self._complaint = str(error)

    async def _round(self) -> float:
        """Returns the seconds until the next."""
        picture, copies = await self._look()
        self.yielding_bytes = sum(
            _freed_bytes(picture, copy, self._dispensable(picture, copy, 1)) for copy in copies.values()
        )
        is_labelled = await self._label(picture, copies)
        if any(map(_is_changing, self._listings.all().values())):
            return AT_REST_S
        if any(picture.stocks[node].is_copying for node in picture.members):
            return SOON_S
        if await self._add_spares(picture):
            return 0.0
        is_short = any(
            each.cause in ("copying", "waiting", "failing") for key in picture.uses for each in picture.shortfalls(key)
        )
        return min(await self._delete_unused(picture, copies), SOON_S if is_short or not is_labelled else AT_REST_S)

    async def _add_spares(self, picture: Picture) -> bool:
        """Makes one batch, if there is one to make."""
        for digest, spread in picture.spreads.items():
            layers = picture.to_fetch(digest).get(picture.node)
            # After an undeploy, this member's copy of the desires can be a moment behind the listings.
            if not layers or picture.awaited(digest) or not self._listings_of(picture, digest):
                continue
            run = runs_of(layers)[0]
            batch = run[: max(1, _BATCH_BYTES // max(1, *(spread.layer_bytes[layer] for layer in run)))]
            try:
                if await self._library.add_spare(digest, batch, self._cluster.present_others):
                    self._problem, self._rest_s = None, 0.0
                    return True
            except BatonError as error:
                self._rest_s = min(2 * self._rest_s + SOON_S, _LONGEST_REST_S)
                self._rests_until_s = time.monotonic() + self._rest_s
                if str(error) != self._problem:
                    log.warning("A spare copy of %s could not be made: %s", picture.uses[digest].name, error)
                self._problem = str(error)
                break
        return False

    async def _delete_unused(self, picture: Picture, copies: Mapping[str, Copy]) -> float:
        """Returns the seconds until more may be due."""
        if not copies:
            return AT_REST_S
        if not picture.is_agreed or any(missing_s < MISSING_S for missing_s in picture.missing.values()):
            return UNUSED_S
        now_s, before, pause_s = time.monotonic(), self._unused_s, AT_REST_S
        self._unused_s = {}
        for digest, copy in copies.items():
            layers = frozenset(picture.unused(digest, copy.contents.layer_count) - self._in_use(copy))
            size_bytes = await asyncio.to_thread(copy.freeable_bytes, layers)
            patience_s = self._patience_s(picture, digest, size_bytes)
            if patience_s is None or not (size_bytes or len(layers) == copy.contents.layer_count):
                continue
            since_s = self._unused_s[digest, layers] = before.get((digest, layers), now_s)
            if since_s + patience_s <= now_s:
                await self._delete(copy, layers, spares.COPIES, "nothing uses them")
            pause_s = min(pause_s, max(SOON_S, since_s + patience_s - now_s))
        return pause_s

    def _patience_s(self, picture: Picture, digest: str, size_bytes: int) -> float | None:
        """None while one of the model's deployments lacks a pipeline, and so may yet want any layer anywhere."""
        placements = [each.current for each in self._listings_of(picture, digest) if not each.adapter]
        if not all(each and not any(map(self._cluster.absence, each.plan.nodes)) for each in placements):
            return None
        is_rebuilt = any(each and each.rebuilt for each in placements)
        return (REBUILT_S if is_rebuilt else UNUSED_S) + size_bytes / picture.bytes_per_s

    def _listings_of(self, picture: Picture, digest: str) -> list[Listing]:
        users = picture.uses[digest].deployments if digest in picture.uses else ()
        return [each for name in users for each in self._listings.replicas(name)]

    async def _delete(self, copy: Copy, layers: Set[int], least: int, why: str) -> int:
        """Those of the layers that the other members still have `least` copies of. Returns the bytes freed."""
        digest = copy.contents.digest
        async with self._deleting:
            with self._library.leaving(digest, frozenset(layers)):
                picture, _ = await self._look()
                model = await asyncio.to_thread(_label_of, copy)
                size_bytes = await self._library.free(digest, lambda: layers & self._dispensable(picture, copy, least))
        if size_bytes:
            name = model.name if model else digest[:12]
            log.info("Copied layers of %s (%s) were deleted, because %s.", name, format_bytes(size_bytes), why)
        return size_bytes

    def _dispensable(self, picture: Picture, copy: Copy, least: int) -> set[int]:
        return picture.dispensable(copy.contents.digest, copy.contents.layer_count, least) - self._in_use(copy)

    def _in_use(self, copy: Copy) -> set[int]:
        """The layers that a worker or a job on this node may read, as of now."""
        digest, everything = copy.contents.digest, set(range(copy.contents.layer_count))
        listed = (task for each in self._listings.placements().values() for task in each.tasks)
        tasks = [*self._tasks(), *(task for task in listed if task.part.node == self._cluster.id)]
        if any(task.is_first and task.cargo.draft and task.cargo.draft.digest == digest for task in tasks):
            return everything
        if bases := models_of_jobs(self._state):
            label = _label_of(copy)
            if any(each.digest == digest or (label and label.content == each.content) for each in bases):
                return everything
        return {layer for task in tasks if task.cargo.digest == digest for layer in task.part.layers}

    async def _label(self, picture: Picture, copies: Mapping[str, Copy]) -> bool:
        """Whether every copy that should have a label has one. The desires can arrive after the listings."""
        models = {each.digest: each for desire in self._desires() for each in (desire.draft, desire.model) if each}
        for digest in copies.keys() & models.keys():
            with contextlib.suppress(BatonError):  # a full disk must not stop the deleting that would mend it
                await asyncio.to_thread(copies[digest].write_label, models[digest].encode())
        return not self._is_member or picture.uses.keys() & copies.keys() <= models.keys()

    async def _look(self) -> tuple[Picture, dict[str, Copy]]:
        cluster, in_use = self._cluster, uses(self._listings.all(), self._desires())
        copies = await asyncio.to_thread(self._library.copies.all)
        question = await asyncio.to_thread(
            lambda: {key: _origin_of(copies[key]) for key in copies.keys() - in_use.keys()}
        )
        question |= dict.fromkeys(in_use)
        members = [node.id for node in cluster.nodes if node.role is Role.MEMBER]
        asked = [node for node in cluster.present_others() if question and (self._is_member or node in members)]
        stocks = await STOCK.poll(cluster.mesh, asked, question, ANSWER_S) | {cluster.id: await self._stock(question)}

        now_s = time.monotonic()
        missing = [node for node in members if node not in stocks and (question or cluster.absence(node))]
        self._missed_s = {node: self._missed_s.get(node, now_s) for node in missing}
        self._seen_s = {digest: self._seen_s.get(digest, now_s) for digest in in_use}
        picture = Picture(
            cluster.id,
            in_use,
            stocks,
            tuple(node for node in members if node in stocks),
            {node: now_s - since_s for node, since_s in self._missed_s.items()},
            {digest: now_s - since_s for digest, since_s in self._seen_s.items()},
            {node for node, each in cluster.membership.members().items() if each.state is State.DEAD},
            awaiting.bytes_per_s(self._library.bytes_per_s),
        )
        return picture, copies

    async def _stock(self, question: Mapping[str, Origin | None]) -> Stock:
        library, outlook = self._library, self._outlook()
        wanted = {*uses(self._listings.all(), self._desires())}
        wanted |= {each.cargo.digest for each in self._listings.placements().values()}
        is_resting = time.monotonic() < self._rests_until_s

        def take() -> Stock:
            shares = {digest: share for digest in question if (share := library.share(digest))}
            copies = {digest: copy for digest, copy in library.copies.all().items() if digest in question}
            entries = summarise(Store(self._state.models)) if any(question.values()) else []
            entries = [each for each in entries if not each["problem"] and _is_intact(library.share(each["digest"]))]
            intact = (key for key, share in shares.items() if _is_intact(share))
            replaced = (key for key, origin in question.items() if origin and _is_replaced(key, origin, entries))
            free_bytes, margin_bytes = disk_usage(self._state)
            return Stock(
                shares,
                outlook,
                0 if is_resting else free_bytes - margin_bytes,
                frozenset(question.keys() & {*wanted, *(each.digest for each in models_of_jobs(self._state))}),
                frozenset(digest for digest, copy in copies.items() if copy.label()),
                frozenset({*intact, *replaced}),
                library.pace.is_copying_for_a_slice,
                self._problem if is_resting else None,
            )

        return await asyncio.to_thread(take)

    def _kept(self) -> list[Model]:
        return list(filter(None, map(_label_of, self._library.copies.all().values())))

    async def _view(self, _: None) -> View:
        return copies_view((await self._look())[0], self._cluster.name)

    def _desires(self) -> list[Desire]:
        has_any = self._is_member and self._state.database.exists()
        return list(DesiredState(self._state).all().values()) if has_any else []


def _is_changing(listing: Listing) -> bool:
    """A deploy is under way. It has the links to itself, and may yet return to the slices that it replaces."""
    return bool(listing.next or listing.next_adapter)


def _label_of(copy: Copy) -> Model | None:
    with contextlib.suppress(ValueError):
        return Model.model_validate_json(copy.label() or b"")
    return None


def _origin_of(copy: Copy) -> Origin | None:
    label = _label_of(copy)
    return Origin(label.name, label.content, label.created) if label else None


def _is_intact(share: Share | None) -> bool:
    return share is not None and share.is_intact


def _is_replaced(digest: str, origin: Origin, entries: Sequence[View]) -> bool:
    """Whether a store has the same files cut into other pieces, or a later model of the same name."""
    return any(
        each["content"] == origin.content
        or (each["name"].lower() == origin.name.lower() and each["created"] >= origin.created)
        for each in entries
        if each["digest"] != digest
    )


def _freed_bytes(picture: Picture, copy: Copy, layers: Set[int]) -> int:
    """About what deleting these layers would free."""
    share = picture.stocks[picture.node].shares.get(copy.contents.digest)
    if share is None or share.is_stored:
        return 0
    common_bytes = share.common_bytes if len(layers) == len(share.layer_bytes) else 0
    return common_bytes + sum(share.layer_bytes[layer] for layer in layers & share.layers)
