"""The request and the result of the `speed` job. Each is sent as JSON."""

from dataclasses import dataclass, field

# Each thread of llama.cpp attends for this many tokens at once, if a step has as many and the cache is 16-bit.
BATCH_TOKENS = 64


@dataclass(frozen=True)
class Subject:
    """What llama.cpp is timed on, for one GGUF. For any other model it is empty."""

    kinds: list[int] = field(default_factory=list)  # The ggml_types of its weights.
    expert_kinds: list[int] = field(default_factory=list)  # Those of them that its experts have.
    head_width: int = 0  # Of its attention, if it has any.
    quantised_cache: bool = False


@dataclass(frozen=True)
class Trial:
    threads: int  # As many as a worker gets.
    buffer_bytes: int  # What it reads, so that no cache can hold it.
    subject: Subject


@dataclass(frozen=True)
class Kernel:
    """How many values a core multiplies in a second, counting each once for every token."""

    lone_values_per_s: float  # For one token, from memory.
    batch_values_per_s: float


@dataclass(frozen=True)
class Speeds:
    threads: int
    memory_bytes_per_s: float  # Read by all the threads together.
    core_bytes_per_s: float  # Read by one alone.
    float_values_per_s: float  # A core's peak of float32 multiply-adds.
    kernels: dict[int, Kernel]  # By ggml_type.
    was_busy: bool  # The threads never had their cores at one time, so the memory's figure is less sure.
    expert_values_per_s: dict[int, float] = field(default_factory=dict)  # In place of a kernel's rate for a batch.
    attention: Kernel | None = None
