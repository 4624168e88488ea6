"""A job, as it is stored and as it is told to members."""

from enum import StrEnum
from typing import Literal

from baton_agent.errors import BatonError
from baton_agent.mesh.roster import Record
from baton_contract.tracebacks import MayQuote

FORMAT = 1

# The two sets of examples. These are also the names of the API's parameters, less "_file".
type Use = Literal["training", "validation"]


class Options(Record):
    """What was asked for. None leaves the choice to Baton."""

    slices: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    learning_rate_multiplier: float = 1.0
    rank: int | None = None
    full: bool = False
    seed: int = 0
    validation_share: float | None = None
    max_tokens: int | None = None
    on_compute_nodes: bool = False


class Source(Record):
    name: str  # what messages call it
    size_bytes: int
    file_id: str = ""  # if it was uploaded


class Order(Record):
    model: str
    name: str | None  # of the result. None has one made up, with `suffix` in it
    suffix: str | None = None
    options: Options
    sources: dict[Use, Source]  # their bytes follow in this order
    metadata: dict[str, str] | None = None


class Recipe(Record):
    """Every choice, made once the examples are known. With them it decides each step."""

    examples: int  # that are trained on
    held_out: int  # further examples of the training file, which validate
    epochs: int
    batch_size: int
    learning_rate: float  # at its peak
    rank: int  # zero trains all weights
    seed: int
    longest_tokens: int
    trained_tokens: int  # in all epochs
    evaluations: int  # how often the validation loss is measured

    @property
    def epoch_steps(self) -> int:
        return -(-self.examples // self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_steps


class Status(StrEnum):
    VALIDATING = "validating_files"
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self in (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)

    @property
    def is_active(self) -> bool:
        return self in (Status.VALIDATING, Status.QUEUED, Status.RUNNING)


class Failure(Record):
    """The first three are the fields of an OpenAI error."""

    code: str
    message: str
    param: str | None = None
    final: bool = False  # whether resuming the job would be no use


class JobError(BatonError, MayQuote):
    """Why a job cannot be taken, or cannot go on."""

    def __init__(self, code: str, message: str, param: str | None = None, *, final: bool = False) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message, param=param, final=final)


class Checkpoint(Record):
    step: int  # how many steps its weights have taken
    created_s: int
    train_loss: float
    valid_loss: float | None  # if it was measured at this step
    checksums: dict[str, str]  # SHA-256, by file


class Point(Record):
    """Of the loss curve. `train_loss` is of the step's batch before the step, and `valid_loss` is after it."""

    step: int
    total_steps: int
    train_loss: float
    valid_loss: float | None = None
    learning_rate: float
    gradient_norm: float


class Job(Record):
    format: int = FORMAT
    id: str  # sorts by the time of creation
    owner: str
    order: Order
    name: str
    created_s: int
    status: Status = Status.VALIDATING
    recipe: Recipe | None = None
    setbacks: int = 0  # interruptions since the last checkpoint, the coordinator's own restarts too
    latest: Point | None = None  # with the latest validation loss, whichever step had it
    failure: Failure | None = None
    finished_s: int | None = None
    stored: Checkpoint | None = None  # the latest that became a model
    stored_as: str | None = None

    @property
    def can_resume(self) -> bool:
        return self.status is Status.PAUSED or (self.failure is not None and not self.failure.final)


class Event(Record):
    created_s: int
    level: Literal["info", "warn", "error"] = "info"
    message: str
    point: Point | None = None


class Activity(Record):
    """What an active job is doing now. A total of zero is not known."""

    label: str
    done: int = 0
    total: int = 0


class Standing(Record):
    """A job, and how far it has come."""

    job: Job
    left_s: float | None
    activity: Activity | None  # None while it takes steps, and when it is not active
    checkpoint: Checkpoint | None
