"""What the commands can tell from the state folder alone, when no node is running."""

from baton_agent.coordinator import adapters, redeploying, replicas, views
from baton_agent.coordinator.census import Census
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import (
    Listing,
    adapter_bytes,
    adapters_of,
    read_listings,
    refuse_if_job,
    refuse_if_relied_on,
    with_adapters,
)
from baton_agent.coordinator.plan import Wishes, with_layer_bytes
from baton_agent.coordinator.preview import Preview, Question
from baton_agent.coordinator.removal import refuse_if_jobs_need
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.membership.driver import saved_names
from baton_agent.mesh import credentials
from baton_agent.mesh.roster import Node, Role
from baton_agent.mesh.settings import default_name
from baton_agent.models.catalogue import Holding
from baton_agent.models.files import Progress
from baton_agent.models.foreseeing import free_bytes
from baton_agent.models.store import Store, StoredModel
from baton_agent.models.summary import summarise
from baton_agent.node import memory, resources
from baton_agent.node.cards import find_obstacles
from baton_agent.node.folder import StateFolder
from baton_agent.node.gauge import Gauge
from baton_agent.node.inventory import Model
from baton_agent.node.reports import Survey
from baton_agent.replica_names import belongs_to, deployment_of
from baton_contract.speed import Speeds
from baton_contract.worker_pb2 import CONTRACT_VERSION


def is_alone(state: StateFolder) -> bool:
    held = credentials.load(state.mesh)
    return held is None or len(held.roster.nodes) == 1


def is_coordinator(state: StateFolder) -> bool:
    held = credentials.load(state.mesh)
    return held is None or held.authority is not None


def is_deployed(state: StateFolder, name: str) -> bool:
    """Whether removing this model would take it from under a deployment."""
    if is_coordinator(state):
        return state.database.exists() and DesiredState(state).holds(name)
    return any(belongs_to(listed, name) for listed in read_listings(saved_names(state.names)))


def refuse_if_in_use(state: StateFolder, name: str) -> None:
    if is_deployed(state, name):
        raise BatonError(f"{name} is deployed. Run `baton undeploy {name}` first.")
    refuse_if_relied_on(name, _deployed(state))
    if is_coordinator(state):  # one that has stepped down runs none of its jobs
        refuse_if_jobs_need(state, name)


def undeploy(state: StateFolder, name: str) -> None:
    """For the coordinator's folder, once it is claimed."""
    desired = DesiredState(state)
    refuse_if_job(name)
    desired.require(name)
    adapters.refuse_if_carrying(name, (desire.unplaced() for desire in desired.all().values()))
    desired.forget(name)


def _deployed(state: StateFolder) -> dict[str, Listing]:
    listings = read_listings(saved_names(state.names))
    return {name: each for name, each in listings.items() if is_deployed(state, deployment_of(name))}


def plan(
    state: StateFolder, model: StoredModel, wishes: Wishes, cap_bytes: int | None = None, count: int | None = None
) -> views.View:
    """On this host alone, beside what it ran last."""
    return _place(state, Model.of(model), Question(name=model.name, wishes=wishes, replicas=count), cap_bytes).plan


def preview(state: StateFolder, question: Question, progress: Progress) -> views.View:
    """What `baton serve` would do."""
    unstored = question.unstored
    model = unstored.model if unstored else Model.of(Store(state.models).get(question.name, progress))
    planned, speeds = _place(state, model, question, None), dict[str, Speeds | str]()
    for node in planned.to_time:
        progress("Timing this host", 0, 0)
        try:
            speeds[node] = Gauge(state).speeds(planned.subject)
        except BatonError as error:
            speeds[node] = str(error)
    view = planned.view(speeds)
    if not is_alone(state):
        view["notes"].append("No node is running here, so this plan counts this host alone and not its cluster.")
    return view


def _place(state: StateFolder, model: Model, question: Question, cap_bytes: int | None) -> Preview:
    held = credentials.load(state.mesh)
    node = held.node if held else Node(key=b"", name=default_name(), role=Role.MEMBER, endpoints=())
    store, listings, unlisted = Store(state.models), _deployed(state), []
    deployed = DesiredState(state).wishes(model.name) if is_coordinator(state) and state.database.exists() else None
    wishes = redeploying.meant(question.wishes, question.replicas, deployed)
    if model.base:
        adapter, model = model, Model.of(store.get(adapters.stored_base(model, summarise(store), ())))
        unlisted.append(adapters.on_base(adapter, model))
    others = (each.current for name, each in listings.items() if each.current and not belongs_to(name, model.name))
    beside = [with_adapters(each, adapters_of(each.cargo.name, each.cargo.content, listings)) for each in others]
    room = memory.without_workers(resources.measure(), [], cap_bytes)
    survey = Survey(
        CONTRACT_VERSION, room, cap_bytes, {}, Holding(whole=True), free_bytes(state), find_obstacles(state)
    )
    census = Census([node.but(role=Role.MEMBER)], {node.id: survey}, ())
    draft = Model.of(store.get(wishes.draft)) if wishes.draft else None
    desire = Desire(wishes=wishes, model=model, draft=draft)
    carried = [*adapters_of(model.name, model.content, listings), *unlisted]
    count = replicas.count_of(question.replicas, sum(belongs_to(name, model.name) for name in listings))
    plans = (
        with_layer_bytes(each, adapter_bytes(carried)) for each in census.place_all(desire, beside, carried, count)
    )
    notes = [adapters.note(each, is_deployed=False) for each in unlisted] + redeploying.notes(wishes, deployed)
    return Preview(question.but(asker=node.id), desire, dict(enumerate(plans, 1)), census, notes)
