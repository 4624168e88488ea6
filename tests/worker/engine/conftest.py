import pytest

from baton_contract.worker_pb2 import LoadRequest
from baton_worker import backends
from baton_worker.engine.backend import Progress
from tests.oracle import Oracle
from tests.parity.tiny import save_model


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return save_model("granite", tmp_path_factory.mktemp("granite"), max_position_embeddings=1024)


@pytest.fixture(scope="package")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="package")
def settings(folder):
    return LoadRequest(path=str(folder), layer_count=4, context_tokens=1024, parallel=4, cache_tokens=1024, threads=1)


@pytest.fixture(scope="package")
def slices(settings):
    def load(first_layer, end_layer):
        request = LoadRequest(first_layer=first_layer, end_layer=end_layer)
        request.MergeFrom(settings)
        return backends.load(request, Progress())

    return [load(0, 1), load(1, 3), load(3, 4)]


@pytest.fixture(scope="package")
def whole(settings):
    request = LoadRequest(end_layer=4)
    request.MergeFrom(settings)
    return backends.load(request, Progress())
