"""The catalogue of events.

No field may hold a prompt, an answer, a document, a key or an invite. Other nodes are given by id, as `peer`, and a
`Snapshot` or an `Enrolled` has their names. Layers are half-open. A new field needs a default, or a new format.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, dataclass_transform

KINDS: dict[str, type["Event"]] = {}
STANDALONE = "collector"  # stands for `baton collector` where a node's id would

type Route = Literal["direct", "relayed", "none"]


@dataclass_transform(frozen_default=True)
class Event:
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        KINDS[kind] = dataclass(frozen=True)(cls)


# A node's life


class NodeStarted(Event, kind="node_started"):
    """The first event of a process."""

    program: str  # "serve" or "relay"
    version: str
    host: str
    pid: int
    boot: str  # the kernel's boot id, which changes when the machine restarts


class Enrolled(Event, kind="enrolled"):
    """The node has its identity: at each start, when the roster changes, and hourly, since journals rotate."""

    role: str
    cluster: str  # its first coordinator's id
    coordinator: str
    names: dict[str, str]  # every node's, by id
    roles: dict[str, str]
    revoked: tuple[str, ...] = ()


class JoinFailed(Event, kind="join_failed"):
    reason: str


class NodeStopped(Event, kind="node_stopped"):
    """The last event of a process, unless it was killed."""

    clean: bool  # it was asked to stop, and did not fail
    reason: str


class Heartbeat(Event, kind="heartbeat"):
    """Every `every_s` while the process runs, with or without a link."""

    every_s: float
    late_s: float  # how long the process was kept from it: suspended, starved or blocked
    reference: str | None = None  # whose clock was sampled, if it answered: the coordinator's id, or STANDALONE
    ahead_s: float | None = None  # this node's clock less the reference's, to within half the round trip
    round_trip_s: float | None = None


class Paused(Event, kind="paused"):
    """On waking, if the event loop stood still for a second or more: suspended, starved or blocked."""

    late_s: float


class DiskChanged(Event, kind="disk_changed"):
    """The state folder's disk, or the store's if that is another, whenever its condition changes."""

    condition: Literal["fine", "low", "full"]
    path: str
    free_bytes: int
    reason: str = ""  # the system's words, if a write failed


class Dropped(Event, kind="dropped"):
    """Events or log lines that came faster than they could be kept."""

    what: str
    count: int


class Logged(Event, kind="log"):
    source: str  # "agent", or "DEPLOYMENT.layers-FIRST-LAST" for a worker
    level: str  # "info", "warning" or "error" for the agent, and "output" for a worker
    text: str


class Unknown(Event, kind="unknown"):
    """Never recorded. It stands for another release's event, whose kind or values this one does not know."""

    sent_as: str
    fields: dict[str, Any]


# Workers


class WorkerStarted(Event, kind="worker_started"):
    deployment: str
    first_layer: int
    end_layer: int
    pid: int
    restarts: int


class WorkerLoaded(Event, kind="worker_loaded"):
    deployment: str
    first_layer: int
    end_layer: int
    pid: int
    load_s: float
    compute: str


type Ending = Literal[
    "stopped",  # by its agent, which had no more use for it: not a fault
    "exited",  # by itself, with `status`
    "signal",  # by `signal`, and not for memory
    "memory",  # by the kernel, for memory
    "hung",
    "refused",  # it answered a call, such as the load, with an error, and was ended for that
    "unstarted",  # the program could not be run
]


class WorkerExited(Event, kind="worker_exited"):
    deployment: str
    first_layer: int
    end_layer: int
    pid: int | None
    ending: Ending
    status: int | None
    signal: str | None  # such as "SIGSEGV"
    cause: str  # a phrase to follow "the worker"
    loaded: bool
    last_lines: tuple[str, ...]


class JobFailed(Event, kind="job_failed"):
    job: str
    cause: str


class SliceFailed(Event, kind="slice_failed"):
    """The node gave a slice up."""

    deployment: str
    first_layer: int
    end_layer: int
    reason: str


class SliceWaiting(Event, kind="slice_waiting"):
    deployment: str
    first_layer: int
    end_layer: int
    lacks: Literal["memory", "disk"]
    reason: str


# Membership and links


class MemberChanged(Event, kind="member_changed"):
    """This node's view of `peer`. One that was never heard of is suspect, at incarnation 0."""

    peer: str
    previous: str
    state: str  # alive, suspect, dead or left
    incarnation: int
    reason: str
    probes_succeeding: bool
    path: Route


class Refuted(Event, kind="refuted"):
    """This node heard that it was suspect or dead, and answered with a new incarnation."""

    incarnation: int


class RegisterName(Event, kind="register_name"):
    """An entry of the table of names reached this node. A deployment's leads to the node of its first slice."""

    name: str
    version: int
    address: str | None  # the placement that takes the requests. None if there is none, or the name was deleted
    node: str | None
    deleted: bool = False


type Dialing = Literal["dialing", "answered", "failed", "unresolved"]  # the last: its name could not be looked up


class Dialed(Event, kind="dialed"):
    address: str
    outcome: Dialing
    is_relay: bool
    reason: str = ""
    peer: str | None = None  # whose address it is, if that is known


class Knocked(Event, kind="knocked"):
    """One datagram to the port of a peer that was just lost."""

    peer: str
    address: str
    refused: bool  # its machine answered that nothing listens there, so the process is gone and the link is not


class EchoTried(Event, kind="echo_tried"):
    """Whether UDP, which the mesh needs, passes between this node and a standalone collector."""

    address: str
    round_trip_s: float | None


class PathChanged(Event, kind="path_changed"):
    peer: str
    previous: Route
    path: Route


class ReplyDelayed(Event, kind="reply_delayed"):
    """An answer to a probe came, but late. At most one is recorded for a peer in a few seconds."""

    peer: str
    path: Route
    delay_s: float
    size_bytes: int


@dataclass(frozen=True)
class MemberView:
    peer: str
    name: str
    state: str
    incarnation: int
    probes_succeeding: bool


@dataclass(frozen=True)
class NameView:
    name: str
    version: int
    address: str | None
    node: str | None


@dataclass(frozen=True)
class LinkView:
    """The counts run from the start of the process."""

    peer: str
    path: Route
    round_trip_s: float | None
    sent_messages: int = 0
    sent_bytes: int = 0
    received_messages: int = 0
    received_bytes: int = 0
    largest_message_bytes: int = 0


@dataclass(frozen=True)
class MemoryView:
    total_bytes: int
    available_bytes: int
    agent_bytes: int
    workers_bytes: int


class Snapshot(Event, kind="snapshot"):
    """A relay's has no members and no names."""

    members: tuple[MemberView, ...]  # this node too
    names: tuple[NameView, ...]
    links: tuple[LinkView, ...]
    memory: MemoryView
    disk_free_bytes: int
    counters: dict[str, int]  # membership's


# Placements and requests


@dataclass(frozen=True)
class PlacedSlice:
    node: str
    first_layer: int
    end_layer: int
    estimated_bytes: int


class Placed(Event, kind="placed"):
    deployment: str
    placement: str
    slices: tuple[PlacedSlice, ...]
    reason: str | None = None  # why it replaces an earlier placement


class DeploymentChanged(Event, kind="deployment_changed"):
    """Two states name a replica: "degraded" when it cannot answer and another can, and "retired" when it goes."""

    deployment: str
    # "abandoned": a deploy failed, and what was deployed before it stays.
    state: Literal["ready", "degraded", "troubled", "failed", "abandoned", "retired", "undeployed"]
    reason: str = ""


class RingChanged(Event, kind="ring_changed"):
    """At the first slice's node: an epoch became ready, or ended."""

    deployment: str
    placement: str
    ready: bool
    reason: str = ""


class RequestRecovered(Event, kind="request_recovered"):
    """A request that was cut off has been taken up by another pipeline."""

    deployment: str
    cause: str
    gap_s: float
    replayed_tokens: int


class RequestFinished(Event, kind="request_finished"):
    """At the node that took it. The times run from its arrival."""

    deployment: str
    outcome: Literal["ok", "cancelled", "refused", "unavailable", "error"]  # refused: the request was at fault
    total_s: float
    first_token_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    accepted_guesses: int = 0
    rejected_guesses: int = 0
    recoveries: int = 0
    reason: str = ""  # only for "unavailable" and "error": a refusal may quote the request


# Fine-tuning


class TrainingChanged(Event, kind="training_changed"):
    """At the coordinator."""

    job: str
    name: str  # of the model that it makes
    base: str
    state: str  # "started", "interrupted", or the status in which it stopped
    step: int
    reason: str = ""  # for a fault in the data only its code, since the words may quote an example
