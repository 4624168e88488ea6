"""Which tiles suit this CPU."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class Target(NamedTuple):
    """Tile shapes for one instruction set. A tile's sums, and the operands of one round, fill the registers."""

    name: str
    lanes: int  # float32 numbers in a register
    dot_weights: int  # a dot tile takes this many rows of the weight...
    dot_tokens: int  # ...and up to this many rows of activations
    outer_rows: int  # an outer tile sums up to this many rows...
    outer_vectors: int  # ...of up to this many registers
    panel_depth: int  # rounds of an outer tile whose vectors stay in the first-level cache
    few_tokens: int  # up to here, the dot kernel beats the panel kernel


AVX2 = Target("avx2", 8, 3, 4, 6, 2, 256, 48)
AVX512 = Target("avx512", 16, 4, 6, 6, 4, 128, 31)

# (triple, CPU name, features): what numba compiles for, which leaves out whatever the operating system has not enabled.
PROCESSOR: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()


def choose_target(features: str) -> Target | None:
    """The best target for LLVM's list of features, or None if torch has to compute."""
    present = set(features.split(","))
    if not {"+avx2", "+fma", "+f16c"} <= present:
        return None
    return AVX512 if "+avx512f" in present else AVX2


TARGET = choose_target(PROCESSOR[2])
