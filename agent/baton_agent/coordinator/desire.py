"""A deployment as the operator asked for it: the wishes, and the models that they name."""

from collections.abc import Sequence

from baton_agent.cache_type import CacheType
from baton_agent.coordinator.estimate import with_quantised_cache
from baton_agent.coordinator.listings import TRAINING, Adapter, Listing, Training
from baton_agent.coordinator.placement import DEFAULT_PARALLEL
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.mesh.roster import Record
from baton_agent.node.inventory import Model
from baton_agent.replica_names import replica_name
from baton_contract.worker_pb2 import FORMAT_GGUF, Footprint, Manifest


class Desire(Record):
    """The models are kept so that they can be placed again while the node that stores them is away."""

    wishes: Wishes
    model: Model
    draft: Model | None = None
    training: Training | None = None  # then the context is the length of the longest example
    adapter: Adapter | None = None  # if the model is one. Then the wishes mean nothing
    replica: int = 1  # each has a desire of its own

    @property
    def name(self) -> str:
        return TRAINING + self.training.job if self.training else replica_name(self.model.name, self.replica)

    def unplaced(self) -> Listing:
        """Its listing, for tending to place if it needs a pipeline."""
        if adapter := self.adapter:
            return Listing(name=self.name, has_answered=True, base=adapter.base, adapter=adapter)
        return Listing(name=self.name, has_answered=True, base=self.model.name if self.training else None)

    def for_planning(self, adapter_bytes: Sequence[int] = ()) -> Model:
        """The model, with the memory of the cache that was asked for, of its draft and of its adapters."""
        manifest = self._with_cache()
        self._add_draft(manifest)
        for footprint in [manifest.cpu, manifest.cuda] if manifest.HasField("cuda") else [manifest.cpu]:
            for layer, size in enumerate(adapter_bytes):
                footprint.layer_bytes[layer] += size
        return self.model.but(serialised_manifest=manifest.SerializeToString())

    def _with_cache(self) -> Manifest:
        name, manifest = self.model.name, self.model.manifest
        if self.wishes.cache is None:
            return manifest
        if manifest.embeds:
            raise BatonError(f"{name} is an embedding model, which keeps no cache between requests. Leave out --cache.")
        if manifest.format != FORMAT_GGUF:
            raise BatonError(
                f"--cache is for a GGUF, and {name} is a safetensors model, whose cache is always float32. Leave it "
                "out, or make a GGUF with `baton convert`."
            )
        if self.wishes.cache == CacheType.F16:
            return manifest
        if why_not := manifest.quantised_cache.why_not:
            raise BatonError(f"{name} cannot have a q8_0 cache, because {why_not}. Leave out --cache.")
        return with_quantised_cache(manifest)

    def _add_draft(self, manifest: Manifest) -> None:
        """To the first layer's memory, since the two run on one device. A draft's cache is never quantised."""
        if self.draft is None:
            return
        draft = self.draft.manifest
        if self.draft.base:
            raise BatonError(f"{self.draft.name} is an adapter, and a draft must be a whole model. Leave out --draft.")
        if manifest.embeds or draft.embeds:
            name = self.model.name if manifest.embeds else self.draft.name
            raise BatonError(f"{name} is an embedding model, and a draft only guesses text. Leave out --draft.")
        if draft.format != manifest.format:
            raise BatonError(
                f"{self.draft.name} cannot be the draft of {self.model.name}, because one is a GGUF and the other is "
                "not. `baton convert` makes a GGUF."
            )
        parallel = self.wishes.parallel or DEFAULT_PARALLEL
        _add(manifest.cpu, draft.cpu, parallel)
        if manifest.HasField("cuda") and draft.HasField("cuda"):
            _add(manifest.cuda, draft.cuda, parallel)
            # Beside a card, the host has logits and masks too, and llama.cpp's embedding.
            manifest.cuda.tokenizer_bytes += draft.cpu.scratch_bytes + draft.cpu.logits_bytes_per_sequence * parallel
            manifest.cuda.tokenizer_bytes += draft.cpu.embedding_bytes
        else:
            manifest.ClearField("cuda")


def _add(footprint: Footprint, draft: Footprint, parallel: int) -> None:
    footprint.embedding_bytes += sum(draft.layer_bytes) + draft.embedding_bytes + draft.head_bytes - draft.tied_bytes
    footprint.embedding_bytes += draft.scratch_bytes + draft.logits_bytes_per_sequence * parallel
    if footprint.amx_bytes:
        footprint.amx_bytes[0] += sum(draft.amx_bytes) + draft.tied_bytes
    # The cache holds at least a context.
    scratch_bytes = draft.scratch_bytes_per_cache_token + draft.scratch_bytes_per_context_token
    footprint.cache_bytes_per_token[0] += sum(draft.cache_bytes_per_token) + scratch_bytes
    footprint.tokenizer_bytes += draft.tokenizer_bytes
