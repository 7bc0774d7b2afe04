"""Every training stage has these flags. The recipe flags change the weights, and the run flags do not."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from staticfire.config.flags import Count, Flags, Positive, Text, flag
from staticfire.config.hub import REPO_ID

TARGETS = ("steps", "tokens", "epochs")
RUN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}")

Decay = Literal["linear", "cosine", "restarts", "trapezoid"]
OptimizerName = Literal["muon", "adamw"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


def _plain_name(name: str) -> str:
    if not RUN_NAME.fullmatch(name):
        raise ValueError("use up to 96 letters, digits, '_', '.' and '-', and begin with neither '.' nor '-'")
    return name


def _repo_id(repo: str) -> str:
    if not re.fullmatch(f"(hf:)?{REPO_ID}", repo, re.ASCII):
        raise ValueError("write the repo as OWNER/NAME")
    return repo.removeprefix("hf:")


def _known_device(device: str) -> str:
    if device == "directml":
        raise ValueError(
            "DirectML is not supported. Its last release, torch-directml 0.2.5, needs torch 2.4.1, and Staticfire "
            "needs 2.9 or later, so the two cannot be installed together. Use --device cpu, or run on Modal"
        )
    if not re.fullmatch(r"auto|cpu|mps|xla|cuda(:\d+)?", device):
        raise ValueError("write auto, cpu, mps, cuda, cuda:N or xla")
    return device


def _not_xla(device: str) -> str:
    if device == "xla":
        raise ValueError("XLA only trains, because writing text changes shapes at every token. Use --device cpu")
    return device


RunName = Annotated[Text, AfterValidator(_plain_name)]
Repo = Annotated[Text, AfterValidator(_repo_id)]
Device = Annotated[str, AfterValidator(_known_device)]
WritingDevice = Annotated[Device, AfterValidator(_not_xla)]


class RecipeFlags(Flags):
    """Target and optimiser (part of the recipe)."""

    steps: Count | None = None
    """The target in optimiser steps."""
    tokens: Count | None = None
    """The target in tokens, such as 200M. With no target or --hours, pre-training takes 20 a parameter."""
    epochs: Positive | None = None
    """The target in passes over the data. Pre-training stops at 4 if no target is given."""
    batch: Annotated[Count, Field(le=2**20)] | None = None
    """Rows in one optimiser step, over all micro-batches. Without it the stage chooses."""
    optimizer: OptimizerName = "muon"
    """muon leaves all but the hidden matrices to AdamW. Default: muon to pre-train, and adamw otherwise."""
    lr: Positive | None = None
    """The peak learning rate of both Muon and AdamW. Without it: by width and batch."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Muon's momentum."""
    decay: Decay = "linear"
    """How the rate falls after the warm-up. `restarts` is --cycles cosines. `trapezoid` holds it for 30% first."""
    cycles: Count = 3
    """How many cosines --decay restarts has."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of the steps over which the rate rises."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """Decoupled weight decay of the matrices."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The largest gradient norm; 0 clips nothing."""
    low_memory: bool = False
    """Keep the optimiser's averages in bf16, rounded stochastically. The weights stay fp32."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data and the masks."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if len(given := [flag(name) for name in TARGETS if getattr(self, name)]) > 1:
            raise ValueError(f"{' and '.join(given)} each set the target. Give only one.")
        return self

    @property
    def has_target(self) -> bool:
        return any(getattr(self, name) for name in TARGETS)


class SecretFlags(Flags):
    """Secrets on Modal. A job gets none that it does not need."""

    secret: Annotated[str, Field(pattern=r"^[\w.-]+(,[\w.-]+)*$")] | None = None
    """Modal secrets, separated by commas, whose variables your own code gets."""
    hub_token: bool = False
    """Give the job your Hub token although its flags name nothing on the Hub, as for a script that loads from there."""


class RunFlags(SecretFlags):
    """Run, limits and hardware (not part of the recipe)."""

    run: RunName | None = None
    """The run's name. Without it the name derives from the recipe, so repeating a command resumes it."""
    fresh: bool = False
    """Set the existing run of this name aside, and start again. Nothing is deleted."""
    dry_run: bool = False
    """Prove the job on this CPU and price it on each GPU. It costs nothing and leaves no run behind."""
    hours: Positive | None = None
    """Pause after this much time, over all attempts. With no target, a timing probe turns it into one."""
    max_usd: Positive | None = None
    """Pause before this much is spent, over all attempts. With the local runner, --gpu rehearses it."""
    budget: Positive | None = None
    """Choose the target so that the run finishes within these USD, which are its cap. A given target is a ceiling."""
    finish: bool = False
    """End the run early: the learning rate decays to zero over a tenth of the steps that it has taken."""
    rollback: Count | None = None
    """Continue from the checkpoint of this step, with another --lr if one is given. Later ones are set aside."""
    pause_at: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Evaluate and pause at this share of the target, as a sweep does."""
    stop_diverged: bool = True
    """Fail a run whose training loss stays far above where it began. --no-stop-diverged trains on."""
    gpu: Text | None = None
    """The Modal GPU, such as L4 or A100:4, or auto for the best value. The local runner only prices with it."""
    prices: Text | None = None
    """A TOML file that overrides the built-in prices, and Modal's live ones."""
    device: Device = "auto"
    """auto, cpu, mps, cuda, cuda:N or xla. auto takes the first of CUDA, MPS and the CPU."""
    precision: Precision = "auto"
    """The type of the matrix products, and of frozen matrices. auto takes what is fastest on the device."""
    micro_batch: Count | None = None
    """Rows in one forward pass; gradients accumulate up to --batch. Without it: as many tokens as fit."""
    grad_ckpt: bool | None = None
    """Recompute activations in the backward pass, to save memory. Without it: only if nothing else fits."""
    compile: bool | None = None
    """Fuse the model's layers with torch.compile. Without it: if the rest of the run repays it."""
    cuda_graphs: bool = True
    """On one card, launch each step as a CUDA graph. --no-cuda-graphs launches it kernel by kernel."""
    deterministic: bool = False
    """Repeat bit for bit on this kind of device: deterministic kernels, and no choice by timing or load. Slower."""
    processes: Annotated[Count, Field(le=64)] = 1
    """Processes on each machine, under torchrun. On Modal it follows --gpu."""
    fsdp: bool | None = None
    """Shard the model over the processes with FSDP2. Without it: only if it does not fit under DDP."""
    nodes: Annotated[Count, Field(le=32)] = 1
    """Machines in a Modal cluster. Each takes all its GPUs, as in --gpu H100:8."""
    log_every: Count = 10
    """Steps between rows of metrics.jsonl."""
    eval_every: Count = 500
    """Steps between held-out evaluations; the last step always has one. Default: ten to 25 small ones, or every 500."""
    eval_tokens: Count = 262_144
    """The most held-out tokens that an evaluation scores for each objective."""
    ckpt_every: Count = 1000
    """Steps between checkpoints."""
    ckpt_minutes: Positive = 10.0
    """Minutes between checkpoints, if the steps take longer."""
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3
    """How many of the last checkpoints stay on disk. The one with the best held-out figure stays too."""
    hf_repo: Repo | None = None
    """A private Hub repo, OWNER/NAME, that receives checkpoints. An empty machine resumes from it."""
    publish: Repo | None = None
    """A private Hub repo, OWNER/NAME, that receives the finished model with its card, as `export` writes it."""
    replace: bool = False
    """Let --publish overwrite a repo that holds another model."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run's tensorboard/ folder."""
    wandb: Text | None = None
    """Also log the metrics to this Weights & Biases project."""

    @model_validator(mode="before")
    @classmethod
    def _budget_is_the_cap(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("budget") is not None and values.get("max_usd") is None:
            return values | {"max_usd": values["budget"]}
        return values

    @model_validator(mode="after")
    def _one_purpose(self) -> Self:
        if self.budget and self.max_usd and self.budget > self.max_usd:
            raise ValueError(
                "--budget is above --max-usd, so the run could not finish. It is a cap itself: drop --max-usd."
            )
        if self.secret and self.nodes > 1:
            raise ValueError("A cluster's secrets are fixed before the job starts. Drop --secret, or --nodes.")
        if self.fresh and (self.finish or self.rollback):
            raise ValueError("--fresh starts again, and --finish and --rollback continue a run. Give only one.")
        return self

    @property
    def cap(self) -> float | None:
        return self.budget or self.max_usd
