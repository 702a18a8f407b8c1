"""The arguments that the old wrapper gave to its entry point, in its order and its spelling."""

from launcher.config.job import TrainJob
from launcher.config.settings import JOB_SPECS
from launcher.config.values import as_text

SAVE_NAME = "fm9g_live_checkpoint"
LOADER_KEYS = ("dataloader_num_threads", "dataloader_prefetch", "dataloader_num_workers", "dataloader_prefetch_factor")
# Settings of ours that one of the wrapper's own arguments carries, so that they reach any entry point.
CARRIED_KEYS = ("model_config", "weight_decay", "offload")


def wrapper_args(job: TrainJob, bundled: bool = False) -> list[str]:
    """The order matters to scripts that read sys.argv. `bundled` adds what only our own entry point can take."""
    values, paths = job.to_values(), job.paths

    def flags(*keys: str) -> list[str]:
        words = []
        for key in keys:
            value = values[key]
            words += [JOB_SPECS[key].flag, as_text(int(value) if isinstance(value, bool) else value)]
        return words

    args = ["--model-config", job.model.config_path]
    args += flags("batch_size", "train_iters", "save_iters")
    args += ["--save-name", SAVE_NAME]
    args += flags("max_length", "lr", "inspect_iters", "warmup_iters", "drop_iters", "lr_scheduler")
    if bundled and job.parallel.offload == "auto":
        args += ["--offload", "auto"]
    elif job.parallel.offload:
        args += ["--offload"]
    args += ["--vocab", paths.vocab]
    args += flags("flash", "tensorboard_all_tasks", "ignore_cuda_oom", "stop_when_end", "only_run_dataloader")
    args += flags("eps", "strict_state_dict", "only_load_model", "resume_no_optimze", "tokenizer_path")
    args += ["--weight-decay", as_text(job.optimizer.weight_decay)]
    args += flags("tp_size", "parallel_load_datastate", "load_dataloader_ckpt", "drop_begin", "drop_rate")
    args += flags("use_checkpoint")
    if job.checkpoint.load_grad:
        args += ["--load-grad", *flags("grad_ckpt_num")]
    if job.checkpoint.async_save:
        args += ["--async_save"]
    if job.legacy.dataloader == "indexed" or bundled:
        args += flags(*LOADER_KEYS)
    if job.checkpoint.save:
        args += ["--save", paths.save, "--save-model", paths.save_model]
    args += ["--log-dir", paths.log_dir, "--tensorboard", paths.tensorboard, "--dataset", job.data.dataset_config]
    if job.checkpoint.resume_ckpt:
        args += ["--load", job.checkpoint.resume_ckpt]
    return args
