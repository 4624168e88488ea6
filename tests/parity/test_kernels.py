"""Products and attention against float64, on every target that this CPU can run."""

import itertools
import math
import mmap
import random
from pathlib import Path

import pytest
import torch
from torch import nn

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS
from baton_worker.reference.kernels import linear as linear_module
from baton_worker.reference.kernels import machine, tuning
from baton_worker.reference.kernels.attention import PagedCache, PagedRow, StepLayout, attend, attention_scratch_bytes
from baton_worker.reference.kernels.linear import WideningLinear, linear, transposed_linear

CPU = torch.device("cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# LLVM splits vectors that are wider than the CPU's, so a CPU with AVX2 also runs the shapes meant for AVX-512.
TARGETS = [None, machine.AVX2, machine.AVX512] if machine.TARGET else [None]


@pytest.fixture(params=TARGETS, ids=lambda target: target.name if target else "torch")
def target(request, monkeypatch):
    monkeypatch.setattr(machine, "TARGET", request.param)
    torch.manual_seed(0)
    return request.param


def assert_close(got, expected):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), expected, rtol=1e-5, atol=1e-5)


def random_weight(height, width, dtype):
    return (torch.randn(height, width) / math.sqrt(width)).to(dtype)


def assert_both_products_are_right(x, weight):
    expected = x.double() @ weight.double().t()
    assert_close(linear(x, weight), expected)
    assert_close(transposed_linear(x, weight.t().contiguous()), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_are_right_for_every_count_of_tokens(target, dtype):
    weight = random_weight(131, 289, dtype)
    for tokens in [*range(70), 255, 256, 257, 600]:
        assert_both_products_are_right(torch.randn(tokens, 289), weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_are_right_for_any_height_and_width(target, dtype):
    for height, width in [*itertools.product([1, 5, 16, 32, 97], [1, 15, 16, 32, 63]), (1000, 96), (64, 4200)]:
        for tokens in (1, 7, 50):
            assert_both_products_are_right(torch.randn(tokens, width), random_weight(height, width, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_number_is_widened_exactly(target, dtype):
    weight = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype).nan_to_num(0, 0, 0).view(-1, 32)
    for tokens in (8, 64):
        x = torch.eye(32).repeat(2, 1)
        for stored in (weight, weight.t().contiguous().t()):
            got = torch.cat([linear(some, stored) for some in x.split(tokens)])
            assert torch.equal(got, weight.float().t().repeat(2, 1))


def test_the_count_of_threads_does_not_change_a_product(target):
    weight, before = random_weight(700, 320, torch.bfloat16), torch.get_num_threads()
    try:
        for threads, tokens in itertools.product((1, 3, 5), (2, 120)):
            tuning.set_threads(threads)
            assert_both_products_are_right(torch.randn(tokens, 320), weight)
    finally:
        tuning.set_threads(before)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_weight_may_be_an_unaligned_view_of_a_read_only_file(target, dtype, tmp_path):
    experts = random_weight(3 * 70, 96, dtype).view(3, 70, 96)
    (tmp_path / "weights").write_bytes(b"odd" + experts.view(torch.uint8).numpy().tobytes())
    with (tmp_path / "weights").open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    mapped = torch.frombuffer(memory, dtype=dtype, offset=3).view(3, 70, 96)
    views = [
        lambda w: w[2],
        lambda w: w[1, 9:50],
        lambda w: w[0, ::2, 7:71],
        lambda w: w[2].t(),
        lambda w: w[0, :, ::2],
    ]
    for view, tokens in itertools.product(views, (3, 60)):
        x = torch.randn(view(experts).shape[1], 2, tokens).permute(1, 2, 0)
        assert_close(linear(x, view(mapped)), x.double() @ view(experts).double().t())


def peak_allocation(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_a_weight_is_never_widened_whole(target, monkeypatch):
    monkeypatch.setattr(linear_module, "BLOCK_ELEMENTS", 1 << 14)
    x, weight = torch.randn(2, 1000), random_weight(1000, 1000, torch.bfloat16)
    assert peak_allocation(lambda: (linear(x, weight), transposed_linear(x, weight))) < weight.nbytes / 10
    assert_both_products_are_right(x, weight)


@pytest.mark.parametrize("tokens", [3, 60])
def test_an_adopted_module_shares_its_weight_and_passes_the_gradient_to_its_input(target, tokens):
    original = nn.Linear(70, 45, dtype=torch.bfloat16)
    adopted = WideningLinear.adopt(original)
    x, gradient = torch.randn(1, tokens, 70, requires_grad=True), torch.randn(1, tokens, 45)
    expected = nn.functional.linear(x.double(), original.weight.double(), original.bias.double())
    assert adopted.weight is original.weight
    assert_close(adopted(x.detach()), expected)
    assert_close(adopted(x), expected)
    adopted(x).backward(gradient)
    assert_close(x.grad, gradient.double() @ original.weight.double())
    assert original.weight.grad is None


def test_a_product_refuses_operands_that_do_not_match(target):
    x, weight = torch.ones(2, 64), torch.ones(8, 64)
    for operands in [(x[:, :32], weight), (x.bfloat16(), weight), (x, weight.to(torch.int8))]:
        with pytest.raises(ValueError, match="Cannot multiply"):
            linear(*operands)


def plain_attention(q, k, v, scale, window=None, softcap=None, sinks=None):
    """The last tokens of one sequence: q is [heads, count, width], and k and v are [kv_heads, length, width]."""
    k, v = (each.double().repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    count, length = q.shape[1], k.shape[1]
    scores = q.double() @ k.mT * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double().view(-1, 1, 1).expand(-1, count, 1)], -1)
    return (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_width", "value_width", "rule"),
    [
        (2, 2, 64, 64, {}),
        (9, 3, 24, 40, {"window": 37}),
        (7, 1, 5, 3, {"softcap": 1.5, "window": 150}),
        (4, 2, 16, 16, {"sinks": torch.tensor([3.0, -2.0, -math.inf, 90.0], dtype=torch.bfloat16), "window": 1}),
        (4, 1, 32, 16, {"sinks": torch.tensor([3.0, -2.0, 0.0, 6.0])}),
        (1, 1, 520, 16, {}),
    ],
)
def test_packed_rows_attend_as_each_sequence_would_alone(target, heads, kv_heads, key_width, value_width, rule):
    """Rows decode, prefill and rewind, in shuffled pages that start out full of NaN."""
    chance, sequences, length = random.Random(0), 3, 30 * PAGE_TOKENS
    cache = PagedCache(sequences * 30, kv_heads, key_width, value_width, CPU)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    pages = chance.sample(range(sequences * 30), sequences * 30)
    keys, values = (torch.empty(sequences, kv_heads, length, width) for width in (key_width, value_width))
    ends, scale = [0] * sequences, 1.5 / math.sqrt(key_width)
    for counts in [(1, 17, 200), (256, 0, 0), (1, 1, 1), (130, 4, 100), (2, 16, 49), (1, 1, 1), (1, 0, 7)]:
        rows = {
            sequence: PagedRow(max(0, ends[sequence] - chance.choice([0, 0, 19])), count, pages[sequence::sequences])
            for sequence, count in enumerate(counts)
            if count
        }
        q = torch.randn(1, sum(counts), heads, key_width).transpose(1, 2)
        k = torch.randn(1, kv_heads, key_width, sum(counts)).mT
        v = torch.randn(1, kv_heads, sum(counts), 2 * value_width)[..., value_width:]
        got = attend(cache, StepLayout(list(rows.values()), CPU), q, k, v, scale=scale, **rule)
        expected = []
        for sequence, row in rows.items():
            new = slice(sum(counts[:sequence]), sum(counts[: sequence + 1]))
            end = ends[sequence] = row.start + row.count
            keys[sequence, :, row.start : end], values[sequence, :, row.start : end] = k[0, :, new], v[0, :, new]
            history = keys[sequence, :, :end], values[sequence, :, :end]
            expected.append(plain_attention(q[0, :, new], *history, scale, **rule))
        assert_close(got, torch.cat(expected)[None])


def test_a_nan_key_spoils_its_own_sequence_and_no_other(target):
    q, k, v = torch.randn(3, 1, 2, 40, 16)
    k[0, :, 3] = math.nan
    layout = StepLayout([PagedRow(0, 20, [0, 2]), PagedRow(0, 20, [1, 3])], CPU)
    got = attend(PagedCache(4, 2, 16, 16, CPU), layout, q, k, v, scale=0.25)[0]
    assert got[3:20].isnan().all()
    assert_close(got[20:], plain_attention(q[0, :, 20:], k[0, :, 20:], v[0, :, 20:], 0.25))


def test_attention_refuses_what_does_not_fit_its_cache(target):
    cache, x = PagedCache(2, 2, 16, 16, CPU), torch.ones(1, 2, 1, 16)
    for page, q, k in [(2, x, x), (-1, x, x), (0, x, x[..., :8]), (0, x, x.half()), (0, torch.ones(1, 3, 1, 16), x)]:
        with pytest.raises(ValueError, match=r"Attention|page table"):
            attend(cache, StepLayout([PagedRow(0, 1, [page])], CPU), q, k, x, scale=1.0)


@pytest.mark.parametrize("count", [1, 40, MAX_STEP_TOKENS])
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_attention_stays_within_its_stated_scratch_in_a_long_context(target, count, kv_heads):
    cache = PagedCache(512, kv_heads, 64, 32, CPU)
    layout = StepLayout([PagedRow(512 * PAGE_TOKENS - count, count, range(512))], CPU)
    q, k, v = torch.randn(1, 4, count, 64), torch.randn(1, kv_heads, count, 64), torch.randn(1, kv_heads, count, 32)
    peak = peak_allocation(lambda: attend(cache, layout, q, k, v, scale=1.0, window=8000, softcap=30.0))
    assert peak <= attention_scratch_bytes(4, kv_heads, 64, 32)


def test_a_cache_takes_memory_only_for_the_pages_in_use():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident_bytes()
    cache = PagedCache(4096, 8, 128, 128, CPU)
    cache.keys[:4], cache.values[:4] = 1, 1
    assert resident_bytes() - before < cache.keys.nbytes / 16
