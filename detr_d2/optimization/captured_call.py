"""One call of a function, captured as CUDA graphs of its forward and backward pass.

Unlike `torch.cuda.make_graphed_callables`, it runs no warm-up passes, which would move batch norm's
statistics, and what it returns never aliases the graphs' memory. So gradients can accumulate, and
calls of different shapes can share one memory pool.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten


class CaptureArena:
    """What the captures of one function share. Only one of them may await its backward pass."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.gradient_buffers: dict[Tensor, Tensor] = {}

    @contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        """`torch.cuda.graph` would also empty the allocator's cache, which takes longer."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        self.stream.wait_stream(torch.cuda.current_stream())
        gc.disable()  # destroying an unreachable graph would invalidate the capture
        try:
            with torch.cuda.stream(self.stream):
                # The loader's thread allocates pinned memory meanwhile.
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    yield graph
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.current_stream().wait_stream(self.stream)


class CapturedCall:
    """Capturing computes nothing: call the result for that.

    Args:
        function: it must have run on this thread with arguments of these shapes, and must not
            synchronize with the host.
        arguments: tensors, and values that are the same in every call.
        module: holds the parameters that `function` reads.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        module: nn.Module,
        arena: CaptureArena,
    ) -> None:
        static_arguments = [
            value.detach().clone().requires_grad_(value.requires_grad)
            if isinstance(value, Tensor)
            else value
            for value in arguments
        ]
        self.inputs = _select_tensors(static_arguments)
        # Autocast's cached casts would be freed while the graph still reads them.
        autocast = torch.autocast(
            "cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with _alias_parameters(module) as aliases, arena.capture() as self.forward_graph, autocast:
            leaves, self.structure = tree_flatten(function(*static_arguments))
        outputs = _select_tensors(leaves)
        self.is_differentiable = [output.requires_grad for output in outputs]
        self.parameters = list(aliases)
        if any(self.is_differentiable):
            self._capture_backward(list(compress(outputs, self.is_differentiable)), aliases, arena)
        self.leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def __call__(self, arguments: Sequence[Any]) -> Any:
        inputs = _select_tensors(arguments)
        if any(self.is_differentiable):
            outputs = iter(_Replay.apply(self, *inputs, *self.parameters))
        else:
            outputs = iter(self.replay_forward(inputs))
        leaves = [next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)

    @torch.no_grad()
    def replay_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for static, value in zip(self.inputs, inputs, strict=True):
            static.copy_(value)
        self.forward_graph.replay()
        return tuple(output.clone() for output in _select_tensors(self.leaves))

    def replay_backward(self, output_gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the inputs, and then those of the parameters."""
        for static, gradient in zip(self.output_gradients, output_gradients, strict=True):
            static.copy_(gradient)
        self.backward_graph.replay()
        copies = iter(torch._foreach_mul(_select_tensors(self.gradients), 1.0))
        return [None if gradient is None else next(copies) for gradient in self.gradients]

    def _capture_backward(
        self, outputs: list[Tensor], aliases: dict[Tensor, Tensor], arena: CaptureArena
    ) -> None:
        sources = [*self.inputs, *self.parameters]
        trainable = [source for source in sources if source.requires_grad]
        buffers = arena.gradient_buffers
        buffers |= {one: torch.empty_like(one) for one in trainable if one not in buffers}
        self.output_gradients = [torch.empty_like(output) for output in outputs]
        with arena.capture() as self.backward_graph, torch.autocast("cuda", enabled=False):
            leaves = [aliases.get(source, source) for source in trainable]
            gradients = torch.autograd.grad(
                outputs, leaves, self.output_gradients, allow_unused=True
            )
            used = {
                source: gradient
                for source, gradient in zip(trainable, gradients, strict=True)
                if gradient is not None
            }
            # Otherwise every shape would hold its own gradients of all the parameters.
            torch._foreach_copy_([buffers[source] for source in used], list(used.values()))
        self.gradients = [buffers[source] if source in used else None for source in sources]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CapturedCall, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.call, outputs = call, call.replay_forward(sources[: len(call.inputs)])
        pairs = zip(outputs, call.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, is_used in pairs if not is_used))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        used = list(compress(gradients, ctx.call.is_differentiable))
        return None, *ctx.call.replay_backward(used)


@contextmanager
def _alias_parameters(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Swap each trainable parameter for a new leaf on the same storage.

    Autograd may have tied the parameter itself to the default stream, which cannot join a capture.
    """
    aliases: dict[Tensor, Tensor] = {
        parameter: nn.Parameter(parameter.detach())
        for parameter in module.parameters()
        if parameter.requires_grad
    }
    with ExitStack() as undo:
        for owner in module.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                if parameter in aliases:
                    undo.callback(setattr, owner, name, parameter)
                    setattr(owner, name, aliases[parameter])
        yield aliases


def _select_tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
