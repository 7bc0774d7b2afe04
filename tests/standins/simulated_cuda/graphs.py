"""CUDA graphs. A replay repeats the captured kernels on the very same tensors, without the Python around them."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def register(card):
    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self._kernels = []

        def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
            results = kernel(*arguments, **options or {})
            copies = kernel in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
            devices = {x.device.type for x in tree_leaves([arguments, results]) if isinstance(x, torch.Tensor)}
            if copies and len(devices) > 1 and not card.registers.inside_kernel:
                raise RuntimeError("A copy between the host and the card cannot be captured.")
            self._kernels.append((kernel, arguments, options or {}, results))
            return results

        def replay(self):
            card.replays += 1
            with card.inside_kernel(), torch.autocast("cuda", enabled=False):
                for kernel, arguments, options, results in self._kernels:
                    for kept, new in zip(tree_leaves(results), tree_leaves(kernel(*arguments, **options)), strict=True):
                        if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                            kept.copy_(new)

        def pool(self):
            return 0, 0

    @contextlib.contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        mode, card.registers.sync_debug_mode = card.registers.sync_debug_mode, 2
        try:
            with graph:
                yield
        finally:
            card.registers.sync_debug_mode = mode

    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
