"""This module lists everything that `import staticfire` offers."""

from staticfire import __version__
from staticfire.api import StageFunction, load, stage_function
from staticfire.cloud.stage import Stage, register
from staticfire.cloud.workflows import training_stage
from staticfire.config.errors import DivergedError, InputError, RunError, StaticfireError, UnreachableError
from staticfire.config.flags import Flags
from staticfire.config.results import Metric, Result
from staticfire.features.custom.task import Task
from staticfire.stages.advise import STAGE as _ADVISE
from staticfire.stages.chat import STAGE as _CHAT
from staticfire.stages.evaluate import STAGE as _EVALUATE
from staticfire.stages.export import STAGE as _EXPORT
from staticfire.stages.generate import STAGE as _GENERATE
from staticfire.stages.pipeline import STAGE as _PIPELINE
from staticfire.stages.prepare_data import STAGE as _PREPARE_DATA
from staticfire.stages.prepare_transitions import STAGE as _PREPARE_TRANSITIONS
from staticfire.stages.record_transitions import STAGE as _RECORD_TRANSITIONS
from staticfire.stages.route import STAGE as _ROUTE
from staticfire.stages.run_script import STAGE as _RUN_SCRIPT
from staticfire.stages.serve import STAGE as _SERVE
from staticfire.stages.sweep import STAGE as _SWEEP
from staticfire.stages.train_custom import STAGE as _TRAIN_CUSTOM
from staticfire.stages.train_diffusion import STAGE as _TRAIN_DIFFUSION
from staticfire.stages.train_distill import STAGE as _TRAIN_DISTILL
from staticfire.stages.train_dpo import STAGE as _TRAIN_DPO
from staticfire.stages.train_drafter import STAGE as _TRAIN_DRAFTER
from staticfire.stages.train_grpo import STAGE as _TRAIN_GRPO
from staticfire.stages.train_lm import STAGE as _TRAIN_LM
from staticfire.stages.train_router import STAGE as _TRAIN_ROUTER
from staticfire.stages.train_scheduler import STAGE as _TRAIN_SCHEDULER
from staticfire.stages.train_sft import STAGE as _TRAIN_SFT
from staticfire.stages.train_strategist import STAGE as _TRAIN_STRATEGIST
from staticfire.stages.train_world_model import STAGE as _TRAIN_WORLD_MODEL
from staticfire.train.builders import CausalBuilder, TextData, TextTaskBuilder
from staticfire.train.config import CausalConfig, RunConfig, TrainingConfig
from staticfire.train.job import DataBuilder, TaskBuilder

__all__ = [
    "CausalBuilder",
    "CausalConfig",
    "DataBuilder",
    "DivergedError",
    "Flags",
    "InputError",
    "Metric",
    "Result",
    "RunConfig",
    "RunError",
    "Stage",
    "StaticfireError",
    "Task",
    "TaskBuilder",
    "TextData",
    "TextTaskBuilder",
    "TrainingConfig",
    "UnreachableError",
    "__version__",
    "advise",
    "chat",
    "evaluate",
    "export",
    "generate",
    "load",
    "pipeline",
    "prepare_data",
    "prepare_transitions",
    "record_transitions",
    "register",
    "route",
    "run_script",
    "serve",
    "stage_function",
    "sweep",
    "train_custom",
    "train_diffusion",
    "train_distill",
    "train_dpo",
    "train_drafter",
    "train_grpo",
    "train_lm",
    "train_router",
    "train_scheduler",
    "train_sft",
    "train_strategist",
    "train_world_model",
    "training_stage",
]

prepare_data = StageFunction(_PREPARE_DATA)
train_diffusion = StageFunction(_TRAIN_DIFFUSION)
train_lm = StageFunction(_TRAIN_LM)
train_sft = StageFunction(_TRAIN_SFT)
train_dpo = StageFunction(_TRAIN_DPO)
train_grpo = StageFunction(_TRAIN_GRPO)
train_distill = StageFunction(_TRAIN_DISTILL)
train_drafter = StageFunction(_TRAIN_DRAFTER)
train_router = StageFunction(_TRAIN_ROUTER)
train_world_model = StageFunction(_TRAIN_WORLD_MODEL)
train_strategist = StageFunction(_TRAIN_STRATEGIST)
train_scheduler = StageFunction(_TRAIN_SCHEDULER)
train_custom = StageFunction(_TRAIN_CUSTOM)
run_script = StageFunction(_RUN_SCRIPT)
sweep = StageFunction(_SWEEP)
pipeline = StageFunction(_PIPELINE)
generate = StageFunction(_GENERATE)
evaluate = StageFunction(_EVALUATE)
route = StageFunction(_ROUTE)
serve = StageFunction(_SERVE)
chat = StageFunction(_CHAT)
export = StageFunction(_EXPORT)
advise = StageFunction(_ADVISE)
prepare_transitions = StageFunction(_PREPARE_TRANSITIONS)
record_transitions = StageFunction(_RECORD_TRANSITIONS)
