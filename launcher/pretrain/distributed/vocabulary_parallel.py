"""Under tensor parallelism, each rank holds the rows of the embedding and of the head for a share of the tokens."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers import PreTrainedModel

from launcher.pretrain.distributed.collectives import summed, with_summed_grad
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.head import Head, is_plain_head
from launcher.pretrain.model.loss import VocabularyShare
from launcher.pretrain.model.tying import tied_names


def split_vocabulary(model: PreTrainedModel, context: DistributedContext) -> None:
    """Leaves the two whole where the model's own code may read their matrices, or has them in further places."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if model.is_custom_code() or not isinstance(embedding, nn.Embedding) or not is_plain_head(head):
        return
    is_tied = head.weight is embedding.weight
    tied = [
        len(names) for names in tied_names(model) if model.get_parameter(names[0]) in {embedding.weight, head.weight}
    ]
    if tied != [2] * is_tied or min(len(embedding.weight), len(head.weight)) < context.dims.tp**2:
        return  # The second would leave a rank with no token.

    def split(weight: Tensor) -> nn.Parameter:
        spread = distribute_tensor(weight.detach(), context.tp_mesh, [Shard(0)], src_data_rank=None)
        return nn.Parameter(spread, weight.requires_grad)

    embedding.weight = split(embedding.weight)
    head.weight = embedding.weight if is_tied else split(head.weight)
    # A model's own class, such as Gemma's, scales what nn.Embedding finds. Ours goes between the two.
    own = type(embedding)
    embedding.__class__ = SplitEmbedding if own is nn.Embedding else type(own.__name__, (own, SplitEmbedding), {})
    head.__class__ = SplitHead


def vocabulary_share(weight: DTensor) -> VocabularyShare:
    """Of a matrix that is split in this way, once FSDP has gathered it."""
    group = weight.device_mesh.get_group()
    return VocabularyShare(first=group.rank() * -(-len(weight) // group.size()), group=group)


class SplitEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        assert isinstance(self.weight, DTensor)
        share, rows = vocabulary_share(self.weight), self.weight.to_local()
        ids = input - share.first
        is_own = (ids >= 0) & (ids < len(rows))
        padding = -1 if self.padding_idx is None else self.padding_idx - share.first
        found = nn.functional.embedding(ids * is_own, rows, padding if 0 <= padding < len(rows) else None)
        return summed(torch.where(is_own.unsqueeze(-1), found, 0), share.group)


class SplitHead(Head):
    def logits(self, hidden: Tensor) -> Tensor:
        """Of the whole vocabulary. Training does without them, unless only the model can compute its loss."""
        assert isinstance(self.weight, DTensor)
        mesh = self.weight.device_mesh
        own = nn.functional.linear(with_summed_grad(hidden, mesh.get_group()), self.weight.to_local())
        whole = torch.empty(*hidden.shape[:-1], self.out_features, device="meta")
        spread = DTensor.from_local(own, mesh, [Shard(own.ndim - 1)], shape=whole.shape, stride=whole.stride())
        return spread.redistribute(placements=[Replicate()]).to_local()
