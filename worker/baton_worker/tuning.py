"""Process-wide settings that the numerical libraries read as they load."""

import os

_ENVIRONMENT = {
    # numba, MKL and torch share one OpenMP pool.
    "NUMBA_THREADING_LAYER": "omp",
    "MKL_THREADING_LAYER": "GNU",
    # Slices on one host take turns on its cores, so an idle thread may spin for about a millisecond and no more.
    "KMP_BLOCKTIME": "1",
    "GOMP_SPINCOUNT": "20000",
    "TOKENIZERS_PARALLELISM": "false",
}


def apply() -> None:
    os.environ.update(_ENVIRONMENT)
