"""Turns a plan's layers for each card into the settings that make llama.cpp place them so."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Offload:
    cards: tuple[int, ...] = ()  # positions in CUDA_VISIBLE_DEVICES
    shares: tuple[int, ...] = ()  # llama.cpp's tensor_split. Their sum is its n_gpu_layers.


def plan_offload(card_layers: Sequence[int], draft_layers: int) -> Offload:
    """Put the model's last layers on the cards, `card_layers` on each, and the head with the last of them.

    llama.cpp lines up the layers, then any built-in draft layers (which it does not load), then the head. It takes
    n_gpu_layers of these from the end, and deals them out in proportion to tensor_split. Shares that add up to
    n_gpu_layers are therefore exact counts.
    """
    cards = tuple(card for card, layers in enumerate(card_layers) if layers)
    if not cards:
        return Offload()
    *earlier, last = (card_layers[card] for card in cards)
    return Offload(cards, (*earlier, last + draft_layers + 1))
