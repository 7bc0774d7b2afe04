"""Where a model's weights live and in which type, and sharding them over the processes with FSDP2.

A frozen matrix is kept in the type that the products use, because autocast would make that copy in every pass anyway.
Everything else is fp32: trained weights, which need their masters, and norms and biases, which cost next to nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from staticfire.engine.distributed import ProcessGroup, is_sharded
from staticfire.engine.hardware import Hardware, autocast


class Replicated(nn.Module):
    """A module whose buffers are frozen weights. Each process holds them whole, and DDP need not send them."""


@dataclass(frozen=True)
class Placement:
    """Where a model's weights belong. Loaders take one in place of a device, and put each weight straight there."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    frozen_dtype: torch.dtype = torch.float32
    group: ProcessGroup = field(default_factory=ProcessGroup)
    """The processes that are building this model together."""

    @classmethod
    def of(cls, where: "Where") -> "Placement":
        return where if isinstance(where, Placement) else cls(torch.device(where))

    @classmethod
    def on(cls, hardware: Hardware, group: ProcessGroup | None = None, sharded: bool = False) -> "Placement":
        """Returns the placement for this hardware. For sharding, rank 0 builds on the host, and the others on meta."""
        group = group or ProcessGroup()
        if hardware.static:
            return cls()
        return cls(
            torch.device("cpu" if group.leads else "meta") if sharded else hardware.device, hardware.dtype, group
        )

    @classmethod
    def current(cls) -> "Placement":
        """Returns the placement that is `active`, and otherwise the CPU in fp32."""
        return _ACTIVE.get(None) or cls()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes the tasks that are built inside this context load their models with this placement."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    @property
    def hollow(self) -> bool:
        """Returns whether a model is to have shapes and no values."""
        return self.device.type == "meta"

    def freezing(self, frozen: bool) -> "Placement":
        """Returns the placement for loading a base model. One that is not `frozen` is loaded in fp32."""
        return self if frozen else replace(self, frozen_dtype=torch.float32)

    def dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        """Returns the dtype of each weight of a frozen model, by its name."""
        lowered = matrices(model)
        weights = model.named_parameters(remove_duplicate=False)
        return {name: self.frozen_dtype if weight in lowered else torch.float32 for name, weight in weights}

    def move(self, model: nn.Module, arrived: Callable[[Tensor], None] = lambda tensor: None) -> None:
        """Moves the model here one tensor at a time, and calls `arrived` with each. Tied weights stay tied."""

        def brought(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            here = torch.empty_like(tensor, dtype=dtype, device=self.device) if tensor.is_meta else tensor.detach()
            arrived(here := here.to(self.device, dtype))
            return here

        lowered = matrices(model)
        moved = dict[Tensor, nn.Parameter]()
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in moved and not is_sharded(weight):
                    low = weight in lowered and not weight.requires_grad
                    values = brought(weight, self.frozen_dtype if low else torch.float32)
                    moved[weight] = nn.Parameter(values, weight.requires_grad) if weight.is_meta else weight
                    moved[weight].data = values
                setattr(module, name, moved.get(weight, weight))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, brought(buffer, torch.float32 if buffer.is_floating_point() else buffer.dtype))
        constant = (each for each in model.named_modules() if isinstance(each[1], Replicated))
        names = [name for prefix, module in constant for name, _ in module.named_buffers(prefix)]
        vars(model)["_ddp_params_and_buffers_to_ignore"] = names


Where = Placement | torch.device | str
_ACTIVE: ContextVar[Placement] = ContextVar("placement")


def matrices(model: nn.Module) -> set[Tensor]:
    """Returns the weights that are only multiplied or looked up: linear layers, embeddings and stacks of experts."""
    return {
        weight
        for name, module in model.named_modules()
        for weight in module.parameters(recurse=False)
        if (weight.ndim == 3 and "expert" in name)
        or (weight.ndim == 2 and (isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D"))
    }


def expert_stacks(model: nn.Module) -> list[tuple[str, str]]:
    """Returns the module and the name of each tensor that holds one matrix for every expert of a mixture."""
    return [
        (owner, name)
        for owner, module in model.named_modules()
        if "expert" in owner
        for name in (
            *(name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3),
            *(name.removeprefix("packed_") for name in module._modules if name.startswith("packed_")),
        )
    ]


def own_precision(model: nn.Module) -> AbstractContextManager[object]:
    """Returns the autocast that a model needs if some of its weights are in 16 bits."""
    narrowest = min(model.parameters(), key=lambda weight: weight.dtype.itemsize)
    return autocast(torch.device("cpu") if narrowest.is_meta else narrowest.device, narrowest.dtype)


def shard(root: nn.Module, blocks: Iterable[nn.Module], hardware: Hardware, group: ProcessGroup) -> None:
    """Shards a model with FSDP2. Only rank 0 needs values: it sends a block at a time, and each rank keeps its part.

    Weights are gathered in the type of the products. Their masters, and the sums of gradients, stay fp32.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(hardware.device.type, (group.world_size,))
    placement = Placement.on(hardware)
    # A CPU's LayerNorm cannot apply 16-bit weights to an fp32 input.
    stays_wide = hardware.device.type == "cpu" and any(isinstance(part, nn.LayerNorm) for part in root.modules())
    gathered = torch.float32 if stays_wide else hardware.dtype
    policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*blocks, root):
        placement.move(module, group.broadcast)
        fully_shard(module, mesh=mesh, mp_policy=policy)
