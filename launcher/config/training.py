"""The settings that shape training: the wrapper's 40 keys, and the bundled entry point's own."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.config.fields import Frozen, Group

RUN = Group("Run", "trainer")
MODEL = Group("Model", "trainer")
DATA = Group("Data", "trainer")
BATCH = Group("Batch and length", "trainer")
OPTIMIZER = Group("Optimizer and schedule", "trainer")
SPEED = Group("Parallelism and speed", "trainer")
SAVING = Group("Saving and resuming", "trainer")
LOGS = Group("Logs and evaluation", "trainer")
OLD = Group("For the old entry point only", "trainer")

Schedule = Literal["cosine", "warmupstabledrop", "warmupstableexp", "noam", "linear", "constant"]
TOKENISED_ONCE = "data is tokenised once, into a cache; dataloader_num_workers sets the readers"


class TrainSettings(Frozen):
    config: str = RUN("8b", "Train config: a name in train_configs/, or a path.", old="")
    model_unique: str = RUN("", "Run ID. Launching an existing ID continues it. Default: a new one.", old="")
    exp_group: str = RUN("", "Prefix of the TensorBoard folder, such as `ablation/`.", old="")
    seed: int = RUN(1234, "Seed of the initial weights, the data order and dropout.", ge=0, lt=2**32)

    # pydantic reserves the name without the underscore.
    model_config_: str = MODEL("", "Model config, FM9G or Hugging Face: a name or a path. Default: `config`.")
    pretrained_model: str = MODEL("", "Start from a Hugging Face name or folder, or an FM9G .pt file.")
    tokenizer_path: str = MODEL(
        "./tokenizer/tokenizer.model",
        "vocab.txt, a SentencePiece .model, tokenizer.json, a Hugging Face name or folder, or `bytes`.",
        old="--tokenizer_path",
    )
    trust_remote_code: bool = MODEL(False, "Run the Python code that comes with a model or tokenizer.")
    strict_state_dict: bool = MODEL(True, "Refuse weights with missing or extra tensors.", old="--strict_state_dict")

    dataset_config: str = DATA("fm9g_sft", "Dataset config: a name in dataset_configs/, or a path.", old="--dataset")
    data: str = DATA("", "A file, folder, glob, `hf:NAME` or dataset_info.json name, in place of that config.")
    dataset_dir: str = DATA("", "Folder of a LLaMA-Factory dataset_info.json. Default: `.`, then `data`.")
    src_txt: str = DATA("", "Column of the prompt, which bears no loss; or, with no answer column, of the text.")
    tgt_txt: str = DATA("", "Column of the text to learn.")
    stage: Literal["sft", "pt"] = DATA("sft", "`sft`: only answers bear loss. `pt`: all of the text does.")
    text_unit: Literal["line", "paragraph", "file"] = DATA("line", "What one document of a text file is.")
    data_encoding: str = DATA("", "Encoding of the data files. Default: detected.")
    max_bad_records: int = DATA(0, "Broken records that a source may have; they are skipped and counted.", ge=0)
    packing: bool = DATA(True, "Fill each row with several documents, which cannot see each other.")
    only_run_dataloader: bool = DATA(False, "Report on the data, and do not train.", old="--only_run_dataloader")
    dataloader_num_workers: int = DATA(
        2, "Threads a rank that read batches ahead; 0 for none.", old="--dataloader_num_workers", ge=0, le=256
    )
    dataloader_prefetch_factor: int = DATA(
        32, "Micro-batches to keep ready.", old="--dataloader_prefetch_factor", ge=1, le=100_000
    )

    batch_size: int = BATCH(1, "Rows in a micro-batch of one rank.", old="--batch-size", ge=1, le=2**20)
    max_length: int = BATCH(4096, "Tokens in a row.", old="--max-length", ge=4, le=2**24)
    grad_accum: int = BATCH(1, "Micro-batches in an update.", ge=1, le=2**20)
    global_batch_size: int | None = BATCH(None, "Rows in an update, on all ranks. Derives grad_accum.", ge=1)
    train_iters: int = BATCH(10, "Updates, and the horizon of the schedule.", old="--train-iters", ge=1)
    epochs: float | None = BATCH(None, "Passes over the data, in place of train_iters.", gt=0, le=10**6)
    stop_when_end: bool = BATCH(
        False,
        "Stop at train_iters. On for the bundled entry point, unless you set it.",
        old="--stop_when_end",
    )

    lr: Annotated[float, Field(ge=0)] | Literal["auto"] = OPTIMIZER(
        1e-5, "Peak learning rate. `auto` takes the advice of `fmlaunch lr`.", old="--lr"
    )
    lr_scheduler: Schedule = OPTIMIZER("cosine", "Shape of the schedule.", old="--lr_scheduler")
    warmup_iters: float = OPTIMIZER(20, "Warm-up: updates, or a share of them if below 1.", old="--warmup-iters", ge=0)
    drop_iters: float = OPTIMIZER(
        0.1, "Decay length of the warmupstable schedules: updates, or a share.", old="--drop-iters", ge=-1
    )
    drop_begin: int = OPTIMIZER(-1, "Update at which warmupstableexp starts to decay.", old="--drop_begin", ge=-1)
    drop_rate: float = OPTIMIZER(0.5, "Decay of warmupstableexp in drop_iters.", old="--drop_rate", gt=0, le=1)
    resume_no_optimze: int = OPTIMIZER(
        0,
        "Second warm-up of the warmupstable schedules, from the starting step.",
        old="--resume_no_optimze",
        ge=0,
    )
    lr_floor: float | None = OPTIMIZER(
        None,
        "Where decay ends, as a share of lr. Default: 0.1 for cosine and warmupstabledrop, else 0.",
        ge=0,
        le=1,
    )
    weight_decay: float = OPTIMIZER(0.1, "Decoupled weight decay.", ge=0)
    decay_norms: bool = OPTIMIZER(True, "Decay norms and biases too. transformers spares them.")
    adam_beta1: float = OPTIMIZER(0.9, "Decay of Adam's first moment.", ge=0, lt=1)
    adam_beta2: float = OPTIMIZER(0.95, "Decay of Adam's second moment.", ge=0, lt=1)
    clip_grad: float = OPTIMIZER(1.0, "Limit of the gradient's norm; 0 for none.", ge=0)
    max_skipped_updates: int = OPTIMIZER(5, "End the run after this many skipped updates in a row.", ge=1)

    tp_size: int = SPEED(1, "Ranks that split each layer between them.", old="--tp-size", ge=1, le=1024)
    replicas: int = SPEED(1, "Groups of ranks that each shard a copy of the model.", ge=1)
    offload: bool | Literal["auto"] = SPEED(
        "auto", "Keep weights and optimizer in host memory. `auto`: only if they would not fit."
    )
    use_checkpoint: bool = SPEED(True, "Recompute activations in the backward pass.", old="--use_checkpoint")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = SPEED(
        "auto", "Type of the arithmetic. `auto`: the model config's on a GPU, fp32 on a CPU."
    )
    compile: bool = SPEED(False, "Compile each block with torch.compile.")
    flash: Literal["cuda", "triton", "1d", "none"] = SPEED(
        "cuda", "`none` uses SDPA; the others a variable-length flash kernel, on a GPU.", old="--flash"
    )
    deterministic: bool = SPEED(False, "Use only GPU kernels that give the same bits each time; they are slower.")
    ignore_cuda_oom: bool = SPEED(True, "Skip an update that runs out of memory.", old="--ignore_cuda_oom")

    save: bool = SAVING(True, "Write checkpoints and the final model.", old="")
    save_iters: int = SAVING(500, "Updates between checkpoints.", old="--save-iters", ge=1)
    save_total_limit: int | None = SAVING(None, "Checkpoints to keep. Default: all.", ge=1)
    async_save: bool = SAVING(False, "Write checkpoints while training goes on.", old="--async_save")
    resume: str = SAVING("auto", "`auto`, `never`, or a checkpoint folder whose whole state is taken.")
    resume_ckpt: str = SAVING("", "A step of this run, or a path, to start from.", old="--load")
    only_load_model: bool = SAVING(
        True, "Take only weights from resume_ckpt; start at step 0.", old="--only_load_model"
    )
    load_grad: bool = SAVING(False, "Take the optimizer's state from resume_ckpt too.", old="--load-grad")
    load_dataloader_ckpt: bool = SAVING(
        False, "Take the data position from resume_ckpt too.", old="--load_dataloader_ckpt"
    )
    restart_data: bool = SAVING(False, "If the data changed since the checkpoint, begin at its first row.")

    log_iters: int = LOGS(10, "Updates between lines of the log. metrics.jsonl gets every one.", ge=1)
    inspect_iters: int = LOGS(
        100, "Updates between tables of parameter statistics; 0 for none.", old="--inspect-iters", ge=0
    )
    eval_data: str = LOGS("", "Evaluation data, named like `data`. Default: a validation or test split.")
    eval_share: float = LOGS(0, "Share of records to hold out from a source that has no such split.", ge=0, lt=1)
    eval_iters: int = LOGS(0, "Updates between evaluations; 0 for one at the end only.", ge=0)
    eval_rows: int | None = LOGS(None, "Rows of each source to evaluate on. Default: all.", ge=1)

    eps: float = OLD(1e-6, "Epsilon of the norms.", old="--eps", inert="the model config's eps decides", gt=0)
    local: bool = OLD(False, "Made the wrapper print less.", old="", inert="it never reached an entry point")
    dataloader: str = OLD(
        "indexed", "`indexed` passes on the dataloader_* settings.", old="", inert="the format is detected"
    )
    dataloader_num_threads: int = OLD(
        1, "Reader threads a dataset.", old="--dataloader_num_threads", inert=TOKENISED_ONCE, ge=1
    )
    dataloader_prefetch: int = OLD(
        2, "Slices queued a dataset.", old="--dataloader_prefetch", inert=TOKENISED_ONCE, ge=1
    )
    parallel_load_datastate: int = OLD(
        16,
        "Threads that read the data state.",
        old="--parallel_load_datastate",
        inert="the data position is one number",
        ge=1,
    )
    grad_ckpt_num: int = OLD(
        160,
        "Optimizer shards of another world size.",
        old="--grad-ckpt-num",
        inert="checkpoints load on any number of ranks",
        ge=1,
    )
    tensorboard_all_tasks: bool = OLD(
        False, "Curves by task.", old="--tensorboard_all_tasks", inert="loss by task is always written"
    )
