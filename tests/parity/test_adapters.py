"""Steps that mix two adapters and the model itself, on every architecture and on both paths, beside peft."""

import numpy as np
import pytest
import torch
from torch import nn

from baton_contract.worker_pb2 import Row
from baton_worker.adapters.fitting import Update
from baton_worker.adapters.tables import AdapterTables
from baton_worker.reference import fused
from baton_worker.reference.architectures import ARCHITECTURES
from baton_worker.reference.kernels import lowrank
from tests.parity.proof import DEVICES, STEPS, TOLERANCE, A, D, Oracle, Pipeline, random_tokens
from tests.parity.test_fused import FAMILIES, fused_pipeline, save_wide, threads
from tests.parity.test_kernels import TARGETS
from tests.parity.tiny import save_model
from tests.parity.tiny_adapters import PeftOracle

__all__ = ["threads"]

# By sequence, as STEPS numbers them.
OWNERS = {1: "all", 2: "", 3: "some", 4: "some"}
# It leaves out layers and modules, and its ranks differ and fill no tile.
SOME = {
    "r": 3,
    "lora_alpha": 2,
    "use_rslora": True,
    "rank_pattern": {"o_proj": 17, r"1\..*": 5},
    "alpha_pattern": {"v_proj": 4.5, r"1\..*": 3},
    "layers_to_transform": [0, 1, 3],
    "exclude_modules": ["k_proj"],
}


def adapted(base, folder):
    plain = Oracle(base)
    oracles = {
        "": plain,
        "all": PeftOracle(plain, folder / "all"),
        "some": PeftOracle(plain, folder / "some", 1, **SOME),
    }
    for name, text in (("all", A), ("some", D)):
        assert np.abs(oracles[name].logits(text) - plain.logits(text)).max() > 1000 * TOLERANCE, "it changes too little"
    return oracles


def largest_error(pipeline, oracles, steps=STEPS):
    for each in pipeline.slices:
        for name in filter(None, oracles):
            each.hold(name, oracles[name].folder)
    errors = []
    for freed, parts in steps:
        for sequence in freed:
            pipeline.free(sequence)
        rows, expected = [], []
        for sequence, text, start, end, outputs in parts:
            adapter = OWNERS[sequence]
            rows.append(Row(sequence=sequence, start=start, tokens=text[start:end], outputs=outputs, adapter=adapter))
            expected.append(oracles[adapter].logits(text)[end - outputs : end])
        errors.append(np.abs(pipeline.forward(rows) - np.concatenate(expected)).max(initial=0))
    return float(np.max(errors))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_mixed_steps_give_the_logits_of_peft_whole_and_in_slices(model_type, tmp_path, record_property):
    base = save_model(model_type, tmp_path / "base")
    oracles = adapted(base, tmp_path)
    for device in DEVICES:
        error = float(np.max([largest_error(Pipeline(base, cuts, device), oracles) for cuts in ((), (2,))]))
        measure = {"name": model_type, "check": "adapters", "device": device, "error": error, "tolerance": TOLERANCE}
        record_property("error", measure)
        assert error < TOLERANCE


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_fused_program_gives_the_logits_of_peft_in_slices(model_type, tmp_path):
    base = save_wide(model_type, tmp_path / "base")
    oracles = adapted(base, tmp_path)
    assert largest_error(fused_pipeline(base, (1, 3)), oracles) < TOLERANCE


def test_a_full_step_that_threads_share_and_that_pauses_between_layers_is_right(tmp_path, threads, monkeypatch):
    base = save_wide("llama", tmp_path / "base", intermediate_size=576)
    oracles = adapted(base, tmp_path)
    threads(3)
    monkeypatch.setattr(fused, "_TICK_PRODUCTS", 1)
    lengths = {1: 101, 2: 30, 3: 125}
    parts = [(number, random_tokens(count, number), 0, count, 9) for number, count in lengths.items()]
    pipeline = fused_pipeline(base, context_tokens=128, pages=20)
    assert largest_error(pipeline, oracles, [([], parts)]) < TOLERANCE


@pytest.mark.parametrize("target", [target for target in TARGETS if target], ids=lambda target: target.name)
def test_the_low_rank_kernels_of_every_target_add_each_tokens_own_update(target):
    generator, module, tables = torch.Generator().manual_seed(0), nn.Identity(), AdapterTables()
    x, y, a, b = (torch.randn(shape, generator=generator) for shape in ((31, 64), (31, 528), (19, 64), (528, 19)))
    entry, names = tables.enter([module]), ["" if token % 9 == 8 else "a" for token in range(31)]
    tables.hold("a", iter([(module, Update(a, b))]))
    expected = y + torch.tensor(list(map(bool, names)))[:, None] * (x @ a.t() @ b.t())
    count, owners, matrix = (torch.tensor(each) for each in ([31], tables.addresses(names), [0, 0, 528]))
    low = torch.empty(31, 19)
    job = lowrank.LowRank(
        count.data_ptr(), owners.data_ptr(), entry, 1, matrix.data_ptr(), x.data_ptr(), 4 * 64, 0, 64, low.data_ptr(),
        19, y.data_ptr(), 4 * 528,
    )  # fmt: skip
    lowrank.reduce_kernel(target).run(job, 2)
    lowrank.expand_kernel(target).run(job, 2)
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-3)
