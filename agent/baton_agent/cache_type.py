"""How a GGUF's cache holds keys and values."""

import enum


class CacheType(enum.StrEnum):
    F16 = "f16"
    Q8_0 = "q8_0"
