"""The sizes of a LoRA, for a model whose shape is known."""

from dataclasses import dataclass

from launcher.config.lora import ChosenLayers, short_names
from launcher.sizing.shape import Shape


@dataclass(frozen=True)
class LoraShape:
    r: int
    adapted: frozenset[str]
    """The last parts of the layers' names."""
    block_parameters: float
    """The mean over the blocks."""
    whole_parameters: int
    """Of the embedding and the head, where they are trained."""
    trains_head: bool
    has_dropout: bool

    @classmethod
    def of(cls, shape: Shape, layers: ChosenLayers, r: int, dropout: float) -> "LoraShape":
        """Layers that `shape` does not know are of a model that it only resembles. All of its own count then."""
        sizes = shape.linear_layers
        adapted = layers.adapted if sizes.keys() >= set(layers.adapted) else list(sizes)
        trains_head = any("embed" not in name and "shared" not in name for name in layers.whole)
        trains_embedding = len(layers.whole) > trains_head
        matrices = min(trains_head + trains_embedding, 1 if shape.tied else 2)
        return cls(
            r=r,
            adapted=frozenset(short_names(adapted)),
            block_parameters=sum(r * sum(sizes[name]) for name in adapted) / shape.layers,
            whole_parameters=matrices * shape.embedding,
            trains_head=trains_head,
            has_dropout=dropout > 0,
        )
