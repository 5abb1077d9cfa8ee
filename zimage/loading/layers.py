"""A network's movable layers, and moving them to where a plan wants them."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch

from zimage.checkpoint.reader import Reader
from zimage.loading.builder import Build, Builder
from zimage.loading.memory import Memory, PinningRefused
from zimage.loading.pinned_copies import PinnedCopies
from zimage.loading.planning import Footprint
from zimage.loading.streaming import Home, LayerPrefetcher, MovableLayer

Moves = dict[MovableLayer, Home]


class Layers(list[MovableLayer]):
    def __init__(self, copies: PinnedCopies | None = None) -> None:
        self.copies = copies or PinnedCopies()
        self.not_pinnable: set[MovableLayer] = set()
        """Pinning these was refused, and is not tried again."""

    def placer(self, sizes: Footprint) -> Callable[[Builder, str, Build], MovableLayer]:
        """Returns a `Builder.place` that adds each layer here, and leaves its weights unread."""

        def place(builder: Builder, name: str, build: Build) -> MovableLayer:
            # The layer keeps nothing that leads back here, so a dropped model is freed without the collector.
            own = Builder(builder.part, builder.quant, Memory(builder.memory.device), merger=builder.merger)
            self.append(MovableLayer(name, own, build, sizes.layers[name], self.copies))
            return self[-1]

        return place

    def moves(self, streamed: Collection[str], waiting_place: Home) -> Moves:
        """Returns the new home of each layer that must move."""
        homes = {layer: waiting_place if layer.name in streamed else Home.DEVICE for layer in self}
        homes |= {layer: Home.FILE for layer in self.not_pinnable if homes.get(layer) == Home.HOST}
        return {layer: home for layer, home in homes.items() if layer.home != home}

    def read(self, moves: Moves, reader: Reader, prefetcher: LayerPrefetcher | None = None) -> None:
        """The layers have been released."""
        for layer, home in moves.items():
            if home == Home.DEVICE:
                layer.read_to_device(reader)
            elif home == Home.HOST:
                try:
                    layer.read_to_host(reader, prefetcher)
                except PinningRefused:
                    self.not_pinnable.add(layer)


@contextlib.contextmanager
def rereading(moves: Moves, device: torch.device) -> Iterator[Reader]:
    """After a failure the layers may be half read, so they go back to their file. The next plan reads them again."""
    try:
        with Reader(device) as reader:
            yield reader
    except BaseException:
        for layer in moves:
            layer.release()
        raise
