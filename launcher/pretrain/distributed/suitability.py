"""Whether a model can be split as the settings ask, as far as it shows without weights."""

from transformers import PreTrainedModel

from launcher.config.job import TrainJob
from launcher.config.splitting import check_split
from launcher.pretrain.distributed.expert_parallel import check_expert_parallel
from launcher.pretrain.distributed.tensor_parallel import tensor_parallel_plan
from launcher.pretrain.model.packing import cannot_split_rows, packing_candidates
from launcher.pretrain.model.traits import Isolation


def check_can_be_split(model: PreTrainedModel, job: TrainJob, world_size: int) -> None:
    parallel, max_length = job.parallel, job.batch.max_length
    check_split(model.config.get_text_config().to_dict(), parallel, world_size, max_length)
    tensor_parallel_plan(model.config, parallel.tp_size)
    check_expert_parallel(model, parallel.ep_size)
    if parallel.cp_size > 1 and Isolation.VARLEN not in packing_candidates(model, max_length):
        raise cannot_split_rows(model, parallel.cp_size)
