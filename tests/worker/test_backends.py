import asyncio
import resource

import grpc
import psutil
import pytest

from baton_contract.worker_pb2 import FORMAT_GGUF, FORMAT_SAFETENSORS, LoadRequest
from baton_worker.backends import inspect
from baton_worker.service import Worker
from tests.parity.editing import edit_json
from tests.parity.fast_models import write_model
from tests.parity.tiny import save_model


@pytest.fixture
def both(tmp_path):
    return write_model(save_model("llama", tmp_path / "model") / "tiny.GGUF").parent


def test_a_folder_with_both_formats_is_safetensors_unless_the_gguf_is_named(both):
    assert inspect(both).manifest.format == FORMAT_SAFETENSORS
    assert inspect(both / "tiny.GGUF").manifest.format == FORMAT_GGUF


def test_refused_safetensors_point_to_the_gguf_beside_them(both):
    edit_json(both / "config.json", model_type="mamba")
    assert "'mamba' is not supported" in (refusal := inspect(both).refusal)
    assert "also holds tiny.GGUF" in refusal


def test_a_gguf_beside_a_config_and_the_hidden_twin_of_absent_weights_is_the_model(both):
    (both / "model.safetensors").rename(both / "._model.safetensors")
    assert list(inspect(both).manifest.files) == ["tiny.GGUF"]


class Call:
    async def abort(self, code, details):
        raise grpc.aio.AbortError(code, details)


@pytest.mark.parametrize("kind", [FORMAT_SAFETENSORS, FORMAT_GGUF], ids=["safetensors", "gguf"])
def test_a_load_that_is_refused_memory_says_so_and_may_be_tried_again(both, kind):
    request = LoadRequest(path=str(both), format=kind, end_layer=4, layer_count=4, parallel=1, threads=1)
    request.context_tokens = request.cache_tokens = 256
    worker = Worker()
    asyncio.run(worker.Load(request, Call()))  # so that imports and compiling are not what runs out

    request.cache_tokens = 2**23
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, usual[1]))
    try:
        with pytest.raises(grpc.aio.AbortError, match=r"Memory ran out.*lower --context") as failure:
            asyncio.run(worker.Load(request, Call()))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    assert failure.value.args[0] is grpc.StatusCode.RESOURCE_EXHAUSTED
