"""The settings that shape training: the wrapper's keys, and the bundled entry point's own.

Each class is one group of a `TrainJob`. A new field becomes a flag, a config key and an argument by itself.
"""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from launcher.config.fields import SettingsGroup, setting

DivergenceAction = Literal["warn", "stop", "rollback"]
MatmulLibrary = Literal["torch", "onednn", "native"]
Recomputation = Literal["auto", "none", "selective", "full"]
OptimizerName = Literal["adamw", "muon"]
Precision = Literal["fp32", "bf16", "fp16"]
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]
ScheduleName = Literal["cosine", "warmupstabledrop", "warmupstableexp", "noam", "linear", "constant"]
TOKENISED_ONCE = "data is tokenised once, into a cache; dataloader_num_workers sets the readers"


class TrainerGroup(SettingsGroup):
    role = "trainer"


class SeedSettings(TrainerGroup):
    heading = "Run"

    seed: int = setting(1234, "Seed of the initial weights, the data order and dropout.", ge=0, lt=2**32)


class ModelSettings(TrainerGroup):
    heading = "Model"

    # pydantic reserves the name model_config.
    config_path: str = setting(
        "", "Model config, FM9G or Hugging Face: a name or a path. Default: `config`.", key="model_config"
    )
    pretrained_model: str = setting("", "Start from a Hugging Face name or folder, or an FM9G .pt file.")
    tokenizer_path: str = setting(
        "./tokenizer/tokenizer.model",
        "vocab.txt, a SentencePiece .model, tokenizer.json, a Hugging Face name or folder, or `bytes`.",
        wrapper_flag="--tokenizer_path",
    )
    chat_template: str = setting(
        "", "A Jinja file, or a tokenizer's folder or name, in place of the tokenizer's own template.", added=True
    )
    trust_remote_code: bool = setting(False, "Run the Python code that comes with a model or tokenizer.")
    strict_state_dict: bool = setting(
        True, "Refuse weights with missing or extra tensors.", wrapper_flag="--strict_state_dict"
    )


class LoraSettings(TrainerGroup):
    heading = "LoRA"

    lora_r: int | None = setting(
        None,
        "Train LoRA adapters of this rank, and freeze the rest. Also `lora_rank`.",
        alias="lora_rank",
        added=True,
        ge=1,
        le=2**14,
    )
    lora_alpha: float | None = setting(
        None, "An adapter's output is scaled by lora_alpha / lora_r. Default: twice lora_r.", added=True, gt=0
    )
    lora_dropout: float = setting(0, "Dropout on each adapter's input.", added=True, ge=0, lt=1)
    lora_layer: str = setting(
        "",
        "Names of the linear layers to adapt, with commas; `embedding` and `head` are trained whole. "
        "Default: `all` in the blocks. Also `lora_target`.",
        alias="lora_target",
        added=True,
    )


class DataSettings(TrainerGroup):
    heading = "Data"

    dataset_config: str = setting(
        "fm9g_sft", "Dataset config: a name in dataset_configs/, or a path.", wrapper_flag="--dataset"
    )
    data: str = setting("", "A file, folder, glob, `hf:NAME` or dataset_info.json name, in place of that config.")
    dataset_dir: str = setting("", "Folder of a LLaMA-Factory dataset_info.json. Default: `.`, then `data`.")
    src_txt: str = setting(
        "", "Column of the prompt, which is left out of the loss; or, with no answer column, of the text."
    )
    tgt_txt: str = setting("", "Column of the text to learn.")
    stage: Literal["sft", "pt"] = setting(
        "sft", "`sft`: the loss is on the answers only. `pt`: it is on all of the text."
    )
    text_unit: Literal["line", "paragraph", "file"] = setting("line", "What one document of a text file is.")
    data_encoding: str = setting("", "Encoding of the data files. Default: detected.")
    token_dtype: TokenType | None = setting(
        None, "Type of the ids in a token file with no header. Default: uint16, if the vocabulary fits.", added=True
    )
    max_bad_records: int = setting(0, "Broken records that a source may have; they are skipped and counted.", ge=0)
    packing: bool = setting(True, "Fill each row with several documents, which cannot see each other.")
    only_run_dataloader: bool = setting(
        False, "Report on the data, and do not train.", wrapper_flag="--only_run_dataloader"
    )
    dataloader_num_workers: int = setting(
        2,
        "Threads per rank that read batches ahead; 0 for none.",
        wrapper_flag="--dataloader_num_workers",
        ge=0,
        le=256,
    )
    dataloader_prefetch_factor: int = setting(
        32, "Micro-batches to keep ready.", wrapper_flag="--dataloader_prefetch_factor", ge=1, le=100_000
    )


class BatchSettings(TrainerGroup):
    heading = "Batch and length"

    batch_size: int = setting(1, "Rows per micro-batch of one rank.", wrapper_flag="--batch-size", ge=1, le=2**20)
    max_length: int = setting(4096, "Tokens per row.", wrapper_flag="--max-length", ge=4, le=2**24)
    grad_accum: int = setting(1, "Micro-batches per step.", ge=1, le=2**20)
    global_batch_size: int | None = setting(None, "Rows per step, on all ranks. Derives grad_accum.", ge=1)
    train_iters: int = setting(
        10, "Optimizer steps, and the horizon of the schedule.", wrapper_flag="--train-iters", ge=1
    )
    epochs: float | None = setting(None, "Passes over the data, in place of train_iters.", gt=0, le=10**6)
    stop_when_end: bool = setting(
        False,
        "Stop at train_iters. On for the bundled entry point, unless you set it.",
        wrapper_flag="--stop_when_end",
    )
    max_target_length: int | None = setting(
        None,
        "Tokens of an encoder-decoder's target; max_length is then the source's. Default: max_length.",
        added=True,
        ge=2,
        le=2**24,
    )

    @property
    def target_length(self) -> int:
        return self.max_target_length or self.max_length


class ScheduleSettings(TrainerGroup):
    heading = "Learning rate"

    lr: Annotated[float, Field(ge=0)] | Literal["auto"] = setting(
        1e-5, "Peak learning rate. `auto` takes the advice of `fmlaunch lr`.", wrapper_flag="--lr"
    )
    lr_scheduler: ScheduleName = setting("cosine", "Shape of the schedule.", wrapper_flag="--lr_scheduler")
    warmup_iters: float = setting(
        20, "Warm-up: steps, or a share of them if below 1.", wrapper_flag="--warmup-iters", ge=0
    )
    drop_iters: float = setting(
        0.1, "Decay length of the warmupstable schedules: steps, or a share.", wrapper_flag="--drop-iters", ge=-1
    )
    drop_begin: int = setting(-1, "Step at which warmupstableexp starts to decay.", wrapper_flag="--drop_begin", ge=-1)
    drop_rate: float = setting(0.5, "Decay of warmupstableexp in drop_iters.", wrapper_flag="--drop_rate", gt=0, le=1)
    resume_no_optimze: int = setting(
        0,
        "Second warm-up of the warmupstable schedules, from the starting step.",
        wrapper_flag="--resume_no_optimze",
        ge=0,
    )
    lr_floor: float | None = setting(
        None,
        "Where decay ends, as a share of lr. Default: 0.1 for cosine and warmupstabledrop, else 0.",
        ge=0,
        le=1,
    )

    def warmup_warnings(self, steps: int) -> list[str]:
        """A warning if a run of so many steps would end before its rate has risen to `lr`."""
        if self.warmup_iters < max(1, steps):
            return []
        return [
            f"All {steps:,} steps are warm-up, since warmup_iters is {self.warmup_iters:g}: the rate never reaches lr. "
            "Train for longer (--train_iters, --epochs), or warm up for a share of the run (--warmup_iters 0.05)."
        ]


class OptimizerSettings(TrainerGroup):
    heading = "Optimizer"

    weight_decay: float = setting(0.1, "Decoupled weight decay.", ge=0)
    decay_norms: bool = setting(True, "Decay norms and biases too. transformers spares them.")
    adam_beta1: float = setting(0.9, "Decay of Adam's first moment.", ge=0, lt=1)
    adam_beta2: float = setting(0.95, "Decay of Adam's second moment.", ge=0, lt=1)
    clip_grad: float = setting(1.0, "Limit of the gradient's norm; 0 for none.", ge=0)
    max_skipped_updates: int = setting(5, "End the run after this many skipped steps in a row.", ge=1)
    optimizer: OptimizerName = setting(
        "adamw", "`muon` trains the blocks' matrices, and leaves the rest to AdamW at the same rate.", added=True
    )


class ParallelSettings(TrainerGroup):
    heading = "Parallelism and speed"

    tp_size: int = setting(1, "Ranks that split each layer between them.", wrapper_flag="--tp-size", ge=1, le=1024)
    replicas: Annotated[int, Field(ge=1)] | Literal["auto"] = setting(
        1,
        "Groups of ranks that each shard a copy of the model. `auto` makes groups of 256 at most, and is the "
        "bundled entry point's unless you set it.",
    )
    offload: bool | Literal["auto"] = setting(
        "auto", "Keep weights and optimizer in host memory. `auto`: only if they would not fit."
    )
    use_checkpoint: bool | Recomputation = setting(
        True,
        "Recompute activations in the backward pass: of all blocks (`full`, or True), of some, or of none. "
        "`auto` for the bundled entry point, unless you set it.",
        wrapper_flag="--use_checkpoint",
    )
    precision: Literal["auto", Precision] = setting(
        "auto", "Type of the arithmetic. `auto`: the model config's on a GPU, fp32 on a CPU."
    )
    compile: bool | Literal["auto"] = setting(
        False, "Compile each block with torch.compile. `auto` for the bundled entry point, unless you set it."
    )
    flash: Literal["cuda", "triton", "1d", "none"] = setting(
        "cuda", "`none` uses SDPA; the others a variable-length flash kernel, on a GPU.", wrapper_flag="--flash"
    )
    deterministic: bool = setting(False, "Use only GPU kernels that give the same bits each time; they are slower.")
    ignore_cuda_oom: bool = setting(True, "Skip a step that runs out of memory.", wrapper_flag="--ignore_cuda_oom")
    loss_chunk: Annotated[int, Field(ge=1)] | Literal["auto"] = setting(
        "auto", "Tokens whose logits exist at one time.", added=True
    )
    matmul_library: Literal["auto", MatmulLibrary] = setting(
        "auto", "What multiplies fp32 matrices on a CPU. `auto`: the quickest on this machine.", added=True
    )
    float8: bool = setting(False, "Float8 products in the blocks, through torchao.", added=True)
    cp_size: int = setting(1, "Ranks that split each row's tokens between them.", added=True, ge=1, le=1024)
    ep_size: int = setting(1, "Ranks that split each layer's experts between them.", added=True, ge=1, le=1024)

    @field_validator("use_checkpoint")
    @classmethod
    def _as_the_wrapper_has_it(cls, value: bool | Recomputation) -> bool | Recomputation:
        return value == "full" if value in ("none", "full") else value

    @property
    def recomputation(self) -> Recomputation:
        """`use_checkpoint`, in words."""
        if isinstance(self.use_checkpoint, bool):
            return "full" if self.use_checkpoint else "none"
        return self.use_checkpoint


class CheckpointSettings(TrainerGroup):
    heading = "Saving and resuming"

    save: bool = setting(True, "Write checkpoints and the final model.", wrapper_flag="")
    save_iters: int = setting(500, "Steps between checkpoints.", wrapper_flag="--save-iters", ge=1)
    save_total_limit: int | None = setting(None, "Checkpoints to keep. Default: all.", ge=1)
    keep_best: int | None = setting(
        None, "Keep these many checkpoints of lowest eval_loss besides. Each is evaluated.", added=True, ge=1
    )
    keep_every: int | None = setting(None, "Keep every checkpoint whose step is a multiple, besides.", added=True, ge=1)
    async_save: bool = setting(False, "Write checkpoints while training goes on.", wrapper_flag="--async_save")
    resume: str = setting("auto", "`auto`, `never`, or a checkpoint folder whose whole state is taken.")
    resume_ckpt: str = setting("", "A step of this run, or a path, to start from.", wrapper_flag="--load")
    only_load_model: bool = setting(
        True, "Take only weights from resume_ckpt; start at step 0.", wrapper_flag="--only_load_model"
    )
    load_grad: bool = setting(False, "Take the optimizer's state from resume_ckpt too.", wrapper_flag="--load-grad")
    load_dataloader_ckpt: bool = setting(
        False, "Take the data position from resume_ckpt too.", wrapper_flag="--load_dataloader_ckpt"
    )
    restart_data: bool = setting(False, "If the data changed since the checkpoint, begin at its first row.")
    on_divergence: DivergenceAction = setting(
        "warn", "After a spike of the loss: go on, stop, or go back to a checkpoint and skip some rows.", added=True
    )


class LoggingSettings(TrainerGroup):
    heading = "Logs and evaluation"

    log_iters: int = setting(10, "Steps between lines of the log. metrics.jsonl gets every one.", ge=1)
    inspect_iters: int = setting(
        100, "Steps between tables of parameter statistics; 0 for none.", wrapper_flag="--inspect-iters", ge=0
    )
    print_inspect: bool = setting(
        False, "Print those tables too, besides writing them to inspect.txt. On if you set inspect_iters.", added=True
    )


class EvalSettings(TrainerGroup):
    heading = "Logs and evaluation"

    eval_data: str = setting("", "Evaluation data, named like `data`. Default: a validation or test split.")
    eval_share: float = setting(0, "Share of records to hold out from a source that has no such split.", ge=0, lt=1)
    eval_iters: int = setting(0, "Steps between evaluations; 0 for one at the end only.", ge=0)
    eval_rows: int | None = setting(None, "Rows of each source to evaluate on. Default: all.", ge=1)


class LegacySettings(TrainerGroup):
    """Keys of the wrapper that mean something only to the old entry point."""

    heading = "For the old entry point only"

    eps: float = setting(
        1e-6, "Epsilon of the norms.", wrapper_flag="--eps", inert="the model config's eps decides", gt=0
    )
    local: bool = setting(
        False, "The wrapper's switch for printing less.", wrapper_flag="", inert="it is not passed to any entry point"
    )
    dataloader: str = setting(
        "indexed", "`indexed` passes on the dataloader_* settings.", wrapper_flag="", inert="the format is detected"
    )
    dataloader_num_threads: int = setting(
        1, "Reader threads per dataset.", wrapper_flag="--dataloader_num_threads", inert=TOKENISED_ONCE, ge=1
    )
    dataloader_prefetch: int = setting(
        2, "Slices queued per dataset.", wrapper_flag="--dataloader_prefetch", inert=TOKENISED_ONCE, ge=1
    )
    parallel_load_datastate: int = setting(
        16,
        "Threads that read the data state.",
        wrapper_flag="--parallel_load_datastate",
        inert="the data position is one number",
        ge=1,
    )
    grad_ckpt_num: int = setting(
        160,
        "Optimizer shards of another world size.",
        wrapper_flag="--grad-ckpt-num",
        inert="checkpoints load on any number of ranks",
        ge=1,
    )
    tensorboard_all_tasks: bool = setting(
        False, "Curves by task.", wrapper_flag="--tensorboard_all_tasks", inert="loss by task is always written"
    )


JOB_GROUPS = (
    SeedSettings,
    ModelSettings,
    LoraSettings,
    DataSettings,
    BatchSettings,
    ScheduleSettings,
    OptimizerSettings,
    ParallelSettings,
    CheckpointSettings,
    LoggingSettings,
    EvalSettings,
    LegacySettings,
)
