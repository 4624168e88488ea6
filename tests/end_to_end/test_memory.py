from tests.gguf_models import smol_gguf
from tests.memory import peaks_with_the_cache_full
from tests.models import SMOL, download


def test_slices_stay_under_their_estimates_with_every_slot_full_and_the_first_compilation():
    for peak, estimate in peaks_with_the_cache_full(download(SMOL), slices=2, context=512, parallel=3):
        assert estimate / 2 < peak <= estimate


def test_a_gguf_stays_under_its_estimate_with_every_slot_full():
    ((peak, estimate),) = peaks_with_the_cache_full(smol_gguf(), slices=1, context=512, parallel=3)
    assert estimate / 2 < peak <= estimate
