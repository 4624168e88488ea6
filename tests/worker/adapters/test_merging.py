import json

import pytest
import torch

from baton_worker import backends
from baton_worker.adapters import merging
from tests.parity.editing import shard
from tests.parity.proof import Oracle
from tests.parity.tiny import save_model
from tests.parity.tiny_adapters import PeftOracle


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32), ("granitemoe", torch.float16)]
)
def test_the_merged_model_has_pefts_weights_in_the_layout_of_its_base(model_type, dtype, tmp_path, monkeypatch):
    base, target = save_model(model_type, tmp_path / "base", dtype=dtype), tmp_path / "merged"
    shard(base)
    target.mkdir()
    adapted = PeftOracle(Oracle(base), tmp_path / "adapter", use_rslora=True)
    manifest, reports = backends.inspect(base).manifest, []
    monkeypatch.setattr(merging, "CHUNK_BYTES", 1000)

    request = json.dumps(list(manifest.files)).encode()
    merging.run([str(adapted.folder), str(base), str(target)], request, lambda *report: reports.append(report))

    assert backends.inspect(target).manifest == manifest
    assert reports[-1][1] == reports[-1][2] == sum(file.stat().st_size for file in target.iterdir())
    expected = {name: each.to(dtype) for name, each in adapted.model.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(
        {name: each.to(dtype) for name, each in Oracle(target).model.state_dict().items()}, expected
    )
