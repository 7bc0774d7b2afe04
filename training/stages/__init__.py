"""One module for each stage. Each has `Config`, and `run(config, workspace) -> result`.

A training stage also has `run`'s two halves, which Modal puts on different machines: `prepare` for a CPU,
and `train`.
"""

from types import ModuleType

from training.stages import (
    advise,
    evaluate,
    export,
    generate,
    prepare_data,
    prepare_transitions,
    record_transitions,
    route,
    train_diffusion,
    train_lm,
    train_router,
    train_scheduler,
    train_sft,
    train_strategist,
    train_world_model,
)

_LANGUAGE = (prepare_data, train_diffusion, train_lm, train_sft, train_router, generate, evaluate, route, export)
_SCHEDULER = (record_transitions, prepare_transitions, train_world_model, train_strategist, train_scheduler, advise)
STAGES: dict[str, ModuleType] = {stage.__name__.rpartition(".")[2]: stage for stage in (*_LANGUAGE, *_SCHEDULER)}
