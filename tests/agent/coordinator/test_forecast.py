import pytest

from baton_agent.cache_type import CacheType
from baton_agent.coordinator.estimate import SlicePlan, Usage
from baton_agent.coordinator.forecast import predict, subject_to_time
from baton_agent.coordinator.plan import Host, Plan
from baton_agent.node.resources import Card, Resources
from baton_contract.speed import Kernel, Speeds, Subject
from baton_contract.worker_pb2 import FORMAT_GGUF, FORMAT_SAFETENSORS, Footprint, Manifest, Work

G = 10**9
Q4_K, Q6_K = 12, 14


def model(model_format=FORMAT_SAFETENSORS, kind=0, size_bytes=2 * G, **footprint):
    """Eighty layers of a thousand million weights, beside which Baton's own costs vanish."""
    product = Work.Product(kind=kind, values=G, size_bytes=size_bytes)
    work = Work(products=[product], attention_values=16384, attention_heads=64)
    cpu = Footprint(layer_bytes=[size_bytes] * 80, cache_bytes_per_token=[8192] * 80, **footprint)
    return Manifest(format=model_format, cpu=cpu, layer_work=[work] * 80)


def speeds(threads=8, memory=50 * G, kernels=None, core=20 * G, **more):
    return Speeds(threads, memory, core, 50 * G, kernels or {}, was_busy=False, **more)


def forecast(manifest, nodes="a", measured=None, round_trip_s=0.0, prompt_tokens=512, on_card=0):
    share, card = 80 // len(nodes), Card("GPU-0", "card", 0, 1000 * G)
    cards = (("GPU-0",), (on_card,), (Usage(),)) if on_card else ()
    slices = tuple(SlicePlan(node, n * share, (n + 1) * share, Usage(), *cards) for n, node in enumerate(nodes))
    links = dict.fromkeys(nodes, round_trip_s)
    hosts = {node: Host(node, node, Resources(0, 1, (card,)), True, links) for node in nodes}
    plan = Plan(65536, 1, 65536, slices)
    return predict(manifest, plan, hosts, dict.fromkeys(nodes, measured or speeds()), prompt_tokens)


def test_memory_bounds_the_rate_and_arithmetic_the_first_token():
    usual = forecast(model())
    assert 0.7 < usual.tokens_per_s / (50 / 160) < 1
    assert 1 < usual.first_token_s / (512 * 80 / 400) < 1.3
    more_cores, more_memory = (forecast(model(), measured=each) for each in (speeds(16), speeds(memory=100 * G)))
    assert more_cores.tokens_per_s == pytest.approx(usual.tokens_per_s, rel=0.02)
    assert more_cores.first_token_s == pytest.approx(usual.first_token_s / 2, rel=0.02)
    assert more_memory.tokens_per_s == pytest.approx(usual.tokens_per_s * 2, rel=0.02)
    assert more_memory.first_token_s == pytest.approx(usual.first_token_s, rel=0.02)


def test_a_few_cores_cannot_use_all_of_a_quick_memory():
    one, two = (forecast(model(), measured=speeds(threads, memory=500 * G)).tokens_per_s for threads in (1, 2))
    assert 0.5 < one / (20 / 160) < 1
    assert two == pytest.approx(2 * one, rel=0.01)


def test_a_ggufs_cache_takes_longer_to_read():
    def growth_s(manifest):
        short, long = (forecast(manifest, prompt_tokens=tokens).tokens_per_s for tokens in (512, 32768))
        return 1 / long - 1 / short

    assert growth_s(model(FORMAT_GGUF)) > 3 * growth_s(model())


def test_the_size_of_the_embedding_costs_nothing():
    assert forecast(model(embedding_bytes=100 * G)) == forecast(model())


def test_more_nodes_share_a_prompt_but_a_token_visits_them_in_turn():
    one, four, distant = forecast(model()), forecast(model(), "abcd"), forecast(model(), "abcd", round_trip_s=0.1)
    assert 0.25 < four.first_token_s / one.first_token_s < 0.4
    assert 0.99 < four.tokens_per_s / one.tokens_per_s < 1
    assert 1 / distant.tokens_per_s - 1 / four.tokens_per_s == pytest.approx(4 * 0.05)
    assert forecast(model(), "aaaa").first_token_s == pytest.approx(one.first_token_s, rel=0.01)


def test_a_long_prompt_slows_every_token_after_it():
    short, long = forecast(model()), forecast(model(), prompt_tokens=32768)
    assert long.tokens_per_s < 0.9 * short.tokens_per_s
    assert long.first_token_s > 1.2 * 64 * short.first_token_s


def test_a_quantised_model_runs_at_the_slower_of_its_kernel_and_the_memory():
    manifest, kernels = model(FORMAT_GGUF, Q4_K, G // 2), {Q4_K: Kernel(10 * G, 40 * G)}
    one_core, many = (forecast(manifest, measured=speeds(threads, kernels=kernels)) for threads in (1, 64))
    assert one_core.tokens_per_s == pytest.approx(10 / 80, rel=0.1)
    assert one_core.first_token_s == pytest.approx(512 * 80 / 40, rel=0.1)
    assert 0.7 < many.tokens_per_s / (50 / 40) < 1


def test_only_a_ggufs_common_types_are_timed():
    manifest = model(FORMAT_GGUF, Q4_K)
    manifest.head_work.products.extend([Work.Product(kind=Q6_K, values=5 * G), Work.Product(kind=0, values=G // 10)])
    assert subject_to_time(manifest, None) == Subject([Q4_K, Q6_K], [], 128, False)
    manifest.layer_work[0].products[0].of_experts = True
    assert subject_to_time(manifest, CacheType.Q8_0) == Subject([Q4_K, Q6_K], [Q4_K], 128, True)
    assert subject_to_time(model(), None) == Subject()


def test_a_ggufs_attention_runs_at_the_rates_measured_for_its_cache_and_the_size_of_its_steps():
    manifest = model(FORMAT_GGUF, Q4_K, G // 2)
    manifest.cpu.cache_bytes_per_token[:] = [0] * 80  # reading it is a cost of its own

    def first_token_s(threads, attention):
        measured = speeds(threads, kernels={Q4_K: Kernel(10 * G, 40 * G)}, attention=attention)
        return forecast(manifest, measured=measured, prompt_tokens=32768).first_token_s

    tiled, untiled, values = Kernel(5 * G, 20 * G), Kernel(5 * G, 5 * G), 80 * 16384 * 32768**2 / 2
    assert first_token_s(64, untiled) - first_token_s(64, tiled) == pytest.approx(values / 64 * 0.15 / G, rel=0.01)
    # So slow a host is given chunks too short for a tile.
    assert first_token_s(2, untiled) == first_token_s(2, tiled)


def test_a_window_bounds_what_a_long_prompt_adds():
    windowed = model()
    for work in windowed.layer_work:
        work.window_tokens = 1024
    at_window, far_beyond = forecast(model(), prompt_tokens=1024), forecast(windowed, prompt_tokens=32768)
    assert forecast(windowed) == forecast(model())
    assert far_beyond.tokens_per_s == pytest.approx(at_window.tokens_per_s, rel=0.001)
    assert 1 < far_beyond.first_token_s / (32 * at_window.first_token_s) < 1.03


def test_a_prompt_reads_every_expert_and_multiplies_at_their_own_rate():
    dense, sparse = model(FORMAT_GGUF, Q4_K, G // 2), model(FORMAT_GGUF, Q4_K, G // 2)
    sparse.cpu.layer_bytes[:] = [8 * G] * 80
    for work in sparse.layer_work:
        work.products[0].of_experts = True
    few, many = (
        speeds(threads, kernels={Q4_K: Kernel(10 * G, 40 * G)}, expert_values_per_s={Q4_K: 20 * G})
        for threads in (1, 512)
    )
    slow, usual = forecast(sparse, measured=few), forecast(dense, measured=few)
    assert slow.tokens_per_s == usual.tokens_per_s
    assert slow.first_token_s == pytest.approx(2 * usual.first_token_s, rel=0.02)
    assert forecast(sparse, measured=many, prompt_tokens=32).first_token_s == pytest.approx(80 * 8 / 45, rel=0.02)


def test_a_prompt_on_a_slow_link_waits_for_its_steps_to_come_round():
    quick = speeds(10**4, memory=10**5 * G)
    # Two steps of 64 tokens are in flight at once, and each takes two hops.
    assert forecast(model(), "ab", quick, round_trip_s=1.0).first_token_s == pytest.approx(4.5, rel=0.05)


def test_the_layers_left_on_the_cpu_set_the_pace_of_a_card():
    none, half, whole = (forecast(model(FORMAT_GGUF), on_card=count).tokens_per_s for count in (0, 40, 80))
    assert 1.7 * none < half < 2 * none < whole / 4


def test_a_prompt_borrows_the_card_for_the_cpus_layers():
    none, half, whole = (forecast(model(FORMAT_GGUF), on_card=count).first_token_s for count in (0, 40, 80))
    assert 2 * whole < half < none / 4
