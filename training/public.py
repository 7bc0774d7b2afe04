"""All that `import staticfire` offers."""

from training import __version__
from training.api import StageFunction, load, stage_function
from training.custom.task import Task
from training.errors import DivergedError, InputError, RunError, StaticfireError, UnreachableError
from training.flags import Flags
from training.jobs.config import RunConfig
from training.jobs.text_config import TrainingConfig
from training.jobs.workflows import training_stage
from training.results import Metric, Result
from training.stage import Stage, register
from training.stages.advise import STAGE as _ADVISE
from training.stages.chat import STAGE as _CHAT
from training.stages.evaluate import STAGE as _EVALUATE
from training.stages.export import STAGE as _EXPORT
from training.stages.generate import STAGE as _GENERATE
from training.stages.prepare_data import STAGE as _PREPARE_DATA
from training.stages.prepare_transitions import STAGE as _PREPARE_TRANSITIONS
from training.stages.record_transitions import STAGE as _RECORD_TRANSITIONS
from training.stages.route import STAGE as _ROUTE
from training.stages.run_script import STAGE as _RUN_SCRIPT
from training.stages.serve import STAGE as _SERVE
from training.stages.sweep import STAGE as _SWEEP
from training.stages.train_custom import STAGE as _TRAIN_CUSTOM
from training.stages.train_diffusion import STAGE as _TRAIN_DIFFUSION
from training.stages.train_dpo import STAGE as _TRAIN_DPO
from training.stages.train_drafter import STAGE as _TRAIN_DRAFTER
from training.stages.train_grpo import STAGE as _TRAIN_GRPO
from training.stages.train_lm import STAGE as _TRAIN_LM
from training.stages.train_router import STAGE as _TRAIN_ROUTER
from training.stages.train_scheduler import STAGE as _TRAIN_SCHEDULER
from training.stages.train_sft import STAGE as _TRAIN_SFT
from training.stages.train_strategist import STAGE as _TRAIN_STRATEGIST
from training.stages.train_world_model import STAGE as _TRAIN_WORLD_MODEL

__all__ = [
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
    "TrainingConfig",
    "UnreachableError",
    "__version__",
    "advise",
    "chat",
    "evaluate",
    "export",
    "generate",
    "load",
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
train_drafter = StageFunction(_TRAIN_DRAFTER)
train_router = StageFunction(_TRAIN_ROUTER)
train_world_model = StageFunction(_TRAIN_WORLD_MODEL)
train_strategist = StageFunction(_TRAIN_STRATEGIST)
train_scheduler = StageFunction(_TRAIN_SCHEDULER)
train_custom = StageFunction(_TRAIN_CUSTOM)
run_script = StageFunction(_RUN_SCRIPT)
sweep = StageFunction(_SWEEP)
generate = StageFunction(_GENERATE)
evaluate = StageFunction(_EVALUATE)
route = StageFunction(_ROUTE)
serve = StageFunction(_SERVE)
chat = StageFunction(_CHAT)
export = StageFunction(_EXPORT)
advise = StageFunction(_ADVISE)
prepare_transitions = StageFunction(_PREPARE_TRANSITIONS)
record_transitions = StageFunction(_RECORD_TRANSITIONS)
