"""What a training step needs in memory and arithmetic. No torch here: a launch works this out at once."""

import dataclasses
from dataclasses import dataclass

from staticfire.config.console import warn
from staticfire.config.errors import RunError
from staticfire.engine.flags import OptimizerName, RunFlags

# Beyond this a larger micro-batch is no faster. A CPU slows down, as its caches overflow.
_ENOUGH_TOKENS = {"cuda": 65_536, "xla": 4096, "mps": 8192, "cpu": 4096}
STACK_ELEMENTS = 1 << 24
"""The optimiser updates about this many weights at once."""
PACKED_BYTES = 0.5 + 4 / 64
"""The bytes of a weight in 4 bits, with its share of its block's scale."""


@dataclass(frozen=True)
class Layout:
    """How a step is carried out. It changes speed and memory, and never the recipe."""

    micro_batch: int
    grad_ckpt: bool = False
    processes: int = 1
    sharded: bool = False
    """Whether the processes use FSDP2 and not DDP."""
    compiled: bool = False
    tokens: int | None = None
    """If set, a micro-batch is filled up to this many tokens, so it takes more rows when they are short."""
    graphed: bool = False
    """Whether a step is replayed as a CUDA graph."""
    fast_paths: tuple[str, ...] = ()
    """The task's fast paths that a compiled step takes."""

    def leaner(self) -> "Layout":
        """Returns the layout to try after running out of memory."""
        if self.micro_batch > 1:
            rows = self.micro_batch // 2
            layout = dataclasses.replace(
                self, micro_batch=rows, tokens=self.tokens and self.tokens * rows // self.micro_batch
            )
        elif not self.grad_ckpt:
            layout = dataclasses.replace(self, grad_ckpt=True)
        elif self.processes > 1 and not self.sharded:
            layout = dataclasses.replace(self, sharded=True)
        else:
            raise RunError(
                "Out of memory with one row at a time. Use a larger GPU, --low-memory, a smaller model or a "
                "shorter --seq-len."
            )
        warn(f"Out of memory. Going on with {layout}; the recipe is unchanged.")
        return layout

    def __str__(self) -> str:
        parts = [
            f"micro-batches of up to {self.tokens:,} tokens" if self.tokens else f"a micro-batch of {self.micro_batch}"
        ]
        if self.processes > 1:
            parts.append(f"{self.processes} processes under {'FSDP2' if self.sharded else 'DDP'}")
        if self.grad_ckpt:
            parts.append("activation checkpointing")
        if self.compiled or self.graphed:
            parts.append(self.path)
        return ", ".join(parts)

    @property
    def path(self) -> str:
        """Describes how the arithmetic is launched, in words."""
        parts = ["compiled", *self.fast_paths] if self.compiled else ["uncompiled"]
        if self.graphed:
            parts.append("CUDA graphs")
        return ", ".join(parts)


@dataclass(frozen=True)
class Memory:
    """The memory that each process needs, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    peak: int
    """Less than the sum when the parts are not all alive at once."""


@dataclass(frozen=True)
class Workload:
    parameters: int
    hidden_parameters: int
    """The parameters in the matrices that Muon may take."""
    largest_matrix: int
    vocab_size: int
    width: int
    layers: int
    flops_per_token: float
    """The FLOPs of the forward and backward pass, without what masks make unnecessary."""
    saved_bytes_per_token: dict[int, float]
    """The activation bytes saved for the backward pass, keyed by the item size of the matrix products."""
    optimizer: OptimizerName
    low_memory: bool
    batch: int
    seq_len: int
    frozen_parameters: int = 0
    """The parameters of a base under LoRA."""
    row_tokens: float | None = None
    """The mean length of a row, if rows are examples. Memory is planned for rows of `seq_len`."""
    packed: bool = False
    """Whether a short row costs only its own tokens."""
    serial_passes: int = 1
    """Forward passes that a micro-batch takes one after another. Writing takes one for each token."""
    other_weight_bytes: int = 0
    """The weight bytes of a second, frozen model on the same device, in fp32."""
    unfused_bytes_per_token: float = 0
    """The part of `saved_bytes_per_token` that CUDA does without, because it has one kernel for a norm."""
    packed_parameters: int = 0
    """The part of `frozen_parameters` that is held in 4 bits. FSDP2 does not shard it."""
    copied_parameters: int = 0
    """The weights of expert stacks that each pass rebuilds, from 4 bits or an adapter, and keeps for the backward."""
    muon_head_parameters: int = 0
    """The parameters of a head that Muon takes too."""

    @property
    def tokens_per_step(self) -> int:
        return round(self.batch * (self.row_tokens or self.seq_len))

    @property
    def trained_parameters(self) -> int:
        return self.parameters - self.frozen_parameters

    @property
    def optimizer_bytes(self) -> int:
        trained = self.trained_parameters
        averages = 2 * trained - (min(self.hidden_parameters, trained) if self.optimizer == "muon" else 0)
        return (averages - self.muon_head_parameters) * (2 if self.low_memory else 4)

    @property
    def checkpoint_bytes(self) -> int:
        return 4 * self.trained_parameters + self.optimizer_bytes

    def saved_bytes_at_rest(self, item_bytes: int) -> int:
        """Returns what the backward pass keeps however few the rows: cast weights, and the head's gradient."""
        head_gradient = 0 if self.frozen_parameters else 4 * self.vocab_size * self.width
        cast = 2 * self.hidden_parameters if item_bytes < 4 else 0
        return cast + head_gradient

    def memory(self, layout: Layout, device_type: str, item_bytes: int) -> Memory:
        tokens = layout.micro_batch * self.seq_len
        head = self.vocab_size * self.width
        low = item_bytes < 4
        shards = layout.processes if layout.sharded else 1
        frozen_bytes = 4 if device_type == "xla" else item_bytes  # only trained weights have fp32 masters
        gradients = 4 * self.trained_parameters // shards
        unpacked = self.frozen_parameters - self.packed_parameters
        weights = gradients + frozen_bytes * (unpacked // shards + self.other_weight_bytes // 4)
        if self.packed_parameters:  # one matrix at a time is unpacked
            weights += int(PACKED_BYTES * self.packed_parameters) + item_bytes * self.largest_matrix
        copies = item_bytes * self.copied_parameters
        weights += copies // self.layers  # a stack's gradient
        in_fp32 = self.hidden_parameters if frozen_bytes == 4 else min(self.hidden_parameters, self.trained_parameters)
        cast = 2 * in_fp32 if low else 0
        optimizer = self.optimizer_bytes // shards
        if layout.sharded:  # the embedding and two blocks are whole at a time, with their gradients, and need no cast
            whole = head + 2 * self.hidden_parameters // self.layers
            weights = weights + whole * (item_bytes if self.frozen_parameters else 8)
            cast = 0
        elif layout.processes > 1:  # DDP's buckets
            weights += gradients

        saved = self.saved_bytes_per_token[item_bytes]
        if device_type == "cuda":
            saved -= self.unfused_bytes_per_token
        activations = int(tokens * saved) + cast + copies
        one_block = activations // self.layers
        recomputed = 8 * tokens * self.width + one_block if layout.grad_ckpt else 0  # only after the loss
        if layout.grad_ckpt:  # each block's input, and one block in full
            activations = 4 * tokens * self.width * (self.layers + 1) + recomputed

        # The loss holds a chunk of logits, the head's gradient and the scored rows with their gradient.
        # The PyTorch path also widens the chunk to fp32.
        chunk_rows = min(max((2**27 if device_type == "cuda" else 2**23) // self.vocab_size, 128), 4096, tokens)
        chunk = chunk_rows * self.vocab_size * (item_bytes + (4 if low and device_type != "cuda" else 0))
        if self.frozen_parameters:  # the head has no gradient, and is in the right type
            head = 0
        loss = 8 * tokens * self.width + 4 * head + max(chunk + (4 * head if low else 0), 4 * head)

        accumulating = layout.micro_batch * layout.processes < self.batch
        stack = min(max(STACK_ELEMENTS, self.largest_matrix), 2 * self.layers * self.largest_matrix, gradients)
        stack = max(stack, self.muon_head_parameters)
        newton_schulz = 4 * item_bytes * stack if self.optimizer == "muon" else 0
        phases = [
            activations + max(loss - recomputed, 4 * head + one_block // 3) + (gradients if accumulating else 0),
            gradients + 8 * head + one_block,  # the end of the backward pass
            gradients + max(newton_schulz, 16 * max(stack, head) if self.low_memory else 0),
        ]
        return Memory(weights, gradients, optimizer, activations, loss, weights + optimizer + max(phases))

    def layout(
        self, memory_bytes: float, device_type: str, item_bytes: int, flags: RunFlags, processes: int = 1
    ) -> Layout | None:
        """Returns the fastest layout that fits and that the flags allow. It has --micro-batch rows, if so many fit."""
        # A tenth is left for fragmentation, and on a GPU a further GiB for its context and libraries.
        room = 0.9 * memory_bytes - (2**30 if device_type == "cuda" else 0)
        share = -(-self.batch // processes)
        row = (self.packed and self.row_tokens) or self.seq_len
        most = min(flags.micro_batch or max(int(_ENOUGH_TOKENS[device_type] // row), 1), share)
        ways = [
            (grad_ckpt, sharded)
            for sharded in (_choices(flags.fsdp) if processes > 1 else [False])
            for grad_ckpt in _choices(flags.grad_ckpt)
        ]
        fewer = [(way, rows) for way in ways for rows in range(most, 0, -1)]
        for (grad_ckpt, sharded), rows in [*((way, most) for way in ways if flags.micro_batch), *fewer]:
            if self.packed and self.row_tokens and not flags.micro_batch:
                tokens = min(rows * self.seq_len, max(_ENOUGH_TOKENS[device_type], self.seq_len))
                layout = Layout(rows, grad_ckpt, processes, sharded, tokens=tokens)
            else:
                equal_parts = rows if flags.micro_batch else -(-share // -(-share // rows))
                layout = Layout(equal_parts, grad_ckpt, processes, sharded)
            if self.memory(layout, device_type, item_bytes).peak <= room:
                return layout
        return None


def leanest(flags: RunFlags, processes: int) -> Layout:
    return Layout(1, flags.grad_ckpt is not False, processes, processes > 1 and flags.fsdp is not False)


def _choices(flag: bool | None) -> list[bool]:
    return [False, True] if flag is None else [flag]
