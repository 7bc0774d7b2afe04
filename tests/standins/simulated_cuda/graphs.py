"""CUDA graphs. A replay repeats the captured kernels on the very same tensors, without the Python around them.

A real capture runs nothing. This one must, to learn the results' shapes, so it undoes what the kernels have written.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _written(kernel, arguments, options):
    if not isinstance(kernel, torch._ops.OpOverload):
        return []
    parameters = kernel._schema.arguments
    given = dict(zip((each.name for each in parameters), arguments, strict=False)) | options
    return _tensors([given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])


def register(card):
    class Graph(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self):
            super().__init__()
            self._kernels = []
            self._generators = [torch.cuda.default_generators[0], torch.default_generator]  # the CPU runs the kernels
            self._own_memory = set()
            self._before = []

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
            options = options or {}
            if options.get("generator") is not None:
                known = {generator._cdata for generator in self._generators}
                if options["generator"]._cdata not in known:
                    raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
            with card.inside_kernel():
                for tensor in _written(kernel, arguments, options):
                    if tensor.untyped_storage().data_ptr() not in self._own_memory:
                        self._before.append((tensor.detach(), tensor.detach().clone()))
            results = kernel(*arguments, **options)
            devices = {tensor.device.type for tensor in _tensors(arguments, results)}
            copies = kernel in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
            if copies and len(devices) > 1 and not card.registers.inside_kernel:
                raise RuntimeError("A copy between the host and the card cannot be captured.")
            read = {tensor.untyped_storage().data_ptr() for tensor in _tensors(arguments, options)}
            self._own_memory |= {tensor.untyped_storage().data_ptr() for tensor in _tensors(results)} - read
            changes_a_view = torch.Tag.inplace_view in getattr(kernel, "tags", ())
            if "cuda" in devices and not changes_a_view:  # what the host computes is not captured
                self._kernels.append(
                    (kernel, *tree_map_only(torch.Tensor, torch.detach, (arguments, options, results)))
                )
            return results

        def register_generator_state(self, generator):
            self._generators.append(generator)

        @contextlib.contextmanager
        def without_effect(self):
            states = [generator.get_state() for generator in self._generators]
            try:
                with self:
                    yield
            finally:
                with card.inside_kernel():
                    while self._before:
                        tensor, values = self._before.pop()
                        tensor.copy_(values)
                for generator, state in zip(self._generators, states, strict=True):
                    generator.set_state(state)

        @torch.no_grad()
        def replay(self):
            card.replays += 1
            with card.inside_kernel(), torch.autocast("cuda", enabled=False), _disable_current_modes():
                for kernel, arguments, options, results in self._kernels:
                    for kept, new in zip(_tensors(results), _tensors(kernel(*arguments, **options)), strict=True):
                        if kept.data_ptr() != new.data_ptr():
                            kept.copy_(new)

        def pool(self):
            return 0, 0

    @contextlib.contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        mode = card.registers.sync_debug_mode
        card.registers.sync_debug_mode = 2
        card.capturing = True
        try:
            with graph.without_effect():
                yield
        finally:
            card.registers.sync_debug_mode = mode
            card.capturing = False

    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
