"""The request and the result of the `speed` job. Each is sent as JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    threads: int  # As many as a worker gets.
    buffer_bytes: int  # What it reads, so that no cache can hold it.
    kinds: list[int]  # ggml_types for which llama.cpp is timed too.


@dataclass(frozen=True)
class Kernel:
    """How many weights of one type a core multiplies in a second, counting each once for every token."""

    lone_values_per_s: float  # For one token, from memory.
    batch_values_per_s: float


@dataclass(frozen=True)
class Speeds:
    threads: int
    memory_bytes_per_s: float  # Read by all the threads together.
    float_values_per_s: float  # A core's peak of float32 multiply-adds.
    kernels: dict[int, Kernel]  # By ggml_type.
    was_busy: bool  # The threads never had their cores at one time, so the memory's figure is less sure.
