"""What the `cards` job, whose argument is a `Format`'s number, says of that format's backend. It travels as JSON."""

from dataclasses import dataclass, field

# What importing a CUDA build of torch adds to a worker on the host, even to one that uses no card.
CUDA_TORCH_BYTES = 512 << 20


@dataclass(frozen=True)
class CudaSupport:
    is_built_in: bool
    cuda_version: int | None = None  # As CUDA spells it: 12090 is 12.9.
    # As nvcc names them: "sm_86" is machine code, and "compute_86" is PTX, which the driver compiles for a later card.
    targets: list[str] = field(default_factory=list)
    start_failure: str | None = None  # Its own words, if it finds none of the cards that it was given.
