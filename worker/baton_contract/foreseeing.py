"""The result of the `foresee` job, as JSON. Its arguments are a path, and a type to convert to if there is one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Foresight:
    manifest: str  # Serialised, in hexadecimal. After a conversion, the GGUF's.
    source_bytes: int  # The model's files, as the store would hold them.
    converted_bytes: int  # The GGUF.
    step_bytes: int  # A 16-bit file that lasts only while it is quantised.
    notes: list[str]  # What had to be supposed, for the operator.
