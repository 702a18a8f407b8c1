"""From a file's tensors to the model's, by transformers' own rules, and without reading them all at once.

Many models are held in memory in another way than they are stored: under other names, or with each layer's experts
stacked into one tensor. from_pretrained applies these same rules, but to the whole model, on every rank.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from launcher.errors import InputError, first_line
from launcher.pretrain.distributed.shards import Region
from launcher.pretrain.model.deferred import Deferred, lazy_of
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights


@dataclass(eq=False)
class _Conversion:
    """Tensors of the file that together make one or more of the model's."""

    target: str
    converter: WeightConverter
    sources: list[tuple[str, str, LazyTensor]] = field(default_factory=list)
    """Each with its name in the file, and the converter's pattern that it matched."""

    def apply(self, model: PreTrainedModel, fetch: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)  # It collects its inputs in itself.
        for key, pattern, tensor in self.sources:
            converter.add_tensor(self.target, key, pattern, functools.partial(fetch, tensor))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def as_in_memory(stored: LazyWeights, model: PreTrainedModel, source: str) -> LazyWeights:
    """By the model's name for each. What has no place in the model is returned too."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted = model.state_dict()

    found: LazyWeights = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):  # Expert 2 is stacked before expert 10.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern and name in wanted:
            conversion = conversions.setdefault(name, _Conversion(name, converter_of[pattern]))
            conversion.sources.append((key, pattern, stored[key]))
        else:
            found.setdefault(name, stored[key])

    @functools.lru_cache(maxsize=1)  # The parts of a tensor that is split are asked for one after the other.
    def convert(conversion: _Conversion) -> dict[str, Tensor]:
        return conversion.apply(model, Deferred)

    def read(conversion: _Conversion, name: str, region: Region) -> Tensor:
        return lazy_of(convert(conversion)[name]).read_part(region)

    for conversion in conversions.values():
        try:
            results = conversion.apply(model, lambda tensor: tensor.meta)
        except (RuntimeError, ValueError, LookupError) as error:
            raise InputError(
                f"{source} does not fit the model: its tensors do not make {conversion.target} ({first_line(error)}).",
                "Use the model config that these weights were trained with.",
            ) from None
        found |= {name: LazyTensor(meta, functools.partial(read, conversion, name)) for name, meta in results.items()}
    return found
