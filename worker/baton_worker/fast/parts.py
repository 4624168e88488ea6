"""What a slice reads of a model's files. The manifest and the load both ask here, so they cannot disagree."""

from baton_contract.worker_pb2 import Part
from baton_worker.fast.files import Header
from baton_worker.fast.slicing import own_tensors
from baton_worker.holes import joined


def common_part(header: Header) -> Part:
    """All but the tensors: each file's header, and any padding, without which no copy would ever be whole."""
    bounds = []
    for path in header.paths:
        places = (tensor.stored for tensor in header.tensors.values())
        edges = sorted(edge for place in places if place.path == path for edge in (place.start, place.end))
        edges = [0, *edges, path.stat().st_size]
        bounds += [(path.name, start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
    return joined(bounds)


def own_part(header: Header, layers: range) -> Part:
    places = {tensor.stored for tensor in own_tensors(header, layers).values()}
    return joined((place.path.name, place.start, place.end) for place in places)
