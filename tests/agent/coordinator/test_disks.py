from baton_agent.coordinator.disks import copy_bytes, held_bytes
from baton_agent.coordinator.estimate import SlicePlan, Usage
from baton_agent.models.catalogue import Holding
from baton_agent.node.inventory import Model
from baton_contract.worker_pb2 import Footprint, Manifest


def model(**more):
    """Its head is tied to its embedding."""
    weights = Footprint(layer_bytes=[100] * 4, embedding_bytes=30, head_bytes=30, tied_bytes=30, tokenizer_bytes=50)
    manifest = Manifest(cpu=weights, **more).SerializeToString()
    return Model(name="m", digest="", content="", created=0, size_bytes=435, serialised_manifest=manifest)


def copied(first, end, holding=None, **more):
    return copy_bytes(model(**more), [SlicePlan("a", first, end, Usage())], holding or Holding())


def test_a_node_fetches_only_the_layers_that_it_lacks_with_the_ends_that_go_with_them():
    assert [copied(0, 1), copied(1, 3), copied(3, 4), copied(0, 4)] == [135, 200, 130, 435]
    assert [copied(1, 4, Holding(layers=(0, 1))), copied(1, 2, Holding(layers=(0, 1)))] == [200, 0]
    assert copied(0, 4, Holding(whole=True)) == 0
    assert [held_bytes(model(), each) for each in (Holding(), Holding(layers=(1,)), Holding(whole=True))] == [
        0,
        100,
        435,
    ]


def test_a_model_that_cannot_be_cut_is_fetched_whole():
    assert copied(0, 1, why_not_sliceable="It is odd.") == 435
