"""The request and the result of the `convert` job. Each is sent as JSON."""

from dataclasses import dataclass

# llama.cpp's names, in lower case, from the largest to the smallest.
TYPES = (
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_1", "q5_k_m", "q5_k_s", "q5_0", "q4_1", "q4_k_m", "q4_k_s", "q4_0"),
    *("iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "iq3_m", "q3_k_s", "iq3_s", "q2_k"),
)


@dataclass(frozen=True)
class Order:
    name: str  # Of the model that is converted.
    source: str  # The folder of its files.
    files: list[str]
    type: str
    workspace: str  # An empty folder, which someone else deletes.
    target: str  # Within the workspace.
    free_bytes: int  # How much it may write.


@dataclass(frozen=True)
class Outcome:
    needed_bytes: int  # If that is more than it may write, nothing was converted.
    notes: list[str]  # How the GGUF differs from its source, for the operator.
