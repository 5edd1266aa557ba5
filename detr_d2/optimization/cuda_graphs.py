"""When a function of a module is replayed as a CUDA graph, and when it runs eagerly.

A GPU computes DETR's operators faster than Python can launch them. A graph launches them at once.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from detr_d2.optimization.captured_call import CaptureArena, CapturedCall

_MAX_SHAPES = 48  # of one function
_MEMORY_FACTOR, _MEMORY_MARGIN = 1.5, 2 * 2**30  # times the peak allocation, plus bytes
# Other modules may synchronize, or branch on values that a graph would hold constant.
_CAPTURABLE_MODULES = (
    "torch.nn.modules.",
    "detr_d2.modeling.",
    "detectron2.layers.wrappers",
    "detectron2.layers.batch_norm",
    "detectron2.modeling.backbone.resnet",
)

_ACTIVE: ContextVar["CudaGraphs | None"] = ContextVar("cuda_graphs", default=None)


def call_graphed[T](module: nn.Module, function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, by a graph inside `CudaGraphs.activate`.

    Args:
        module: holds all the state that `function` reads.
        function: tensor operators only. It may be called once between two backward passes.
        arguments: CUDA tensors and hashable values.
    """
    graphs = _ACTIVE.get()
    return function(*arguments) if graphs is None else graphs.call(module, function, arguments)


class CudaGraphs:
    """The graphs of one trainer or predictor.

    Args:
        device: the model's. On a CPU every call is eager.
        enabled: False makes every call eager.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        self.enabled = enabled and device.type == "cuda"
        self._functions: dict[str, _FunctionGraphs] = defaultdict(_FunctionGraphs)
        self._lock = threading.Lock()  # a graph has one set of input and output buffers

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.device, self.enabled)

    @property
    def graph_count(self) -> int:
        return sum(len(graphs.calls) for graphs in self._functions.values())

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _ACTIVE.set(self if self.enabled else None)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def release(self) -> None:
        """Free the graphs' memory."""
        self._functions.clear()

    def call[T](self, module: nn.Module, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        with torch.cuda.device(self.device):
            # Only the order of one stream keeps two threads' replays apart.
            if torch.cuda.current_stream() != torch.cuda.default_stream():
                return function(*arguments)
            with self._lock:
                return self._functions[function.__qualname__].call(module, function, arguments)


class _FunctionGraphs:
    """The first call with a shape is eager, which plans its kernels. The second one captures it."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, CapturedCall] = {}
        self.eager_keys: set[Hashable] = set()
        self.arena: CaptureArena | None = None
        self.state: _ModuleState | None = None

    def call[T](self, module: nn.Module, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        key = _describe_call(arguments)
        thread_key = key, threading.get_ident()  # cuDNN's plans and handles are a thread's own
        if key in self.calls:
            outputs = self.calls[key](arguments)
            if self.state == _ModuleState(module):  # checked while the GPU computes
                return outputs
            del outputs
            self._clear()
        elif thread_key in self.eager_keys and self._prepare_capture(module):
            self.arena = self.arena or CaptureArena()
            self.calls[key] = CapturedCall(function, arguments, module, self.arena)
            return self.calls[key](arguments)
        outputs = function(*arguments)
        if (state := _ModuleState(module)) != self.state:
            self._clear()
            self.state = state
        self.eager_keys.add(thread_key)
        return outputs

    def _prepare_capture(self, module: nn.Module) -> bool:
        if len(self.calls) >= _MAX_SHAPES or not all(map(_is_capturable, module.modules())):
            return False
        # Graphs hold their activations beside those of eager calls.
        required_bytes = _MEMORY_FACTOR * torch.cuda.max_memory_allocated() + _MEMORY_MARGIN
        return torch.cuda.mem_get_info()[0] > required_bytes and self.state == _ModuleState(module)

    def _clear(self) -> None:
        self.calls.clear()
        self.eager_keys.clear()
        self.arena = None


class _ModuleState:
    """All that a graph holds constant: attributes, hooks, and the tensors' addresses.

    It references those objects, so that neither an id nor an address is reused while it is held.
    """

    def __init__(self, root: nn.Module) -> None:
        self.references: list[object] = []
        self.values: list[object] = []
        is_training = torch.is_grad_enabled()
        for module in root.modules():
            attributes = list(vars(module).values())
            self.references.append(attributes)
            self.values += map(id, attributes)
            self.values.append(_has_hooks(module))
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None:
                    # Folded and cast copies of constant weights are cached by version.
                    is_cached = name in ("weight", "bias") and not (
                        is_training and tensor.requires_grad
                    )
                    version = tensor._version if is_cached else None
                    self.references.append(tensor.untyped_storage())
                    self.values += tensor.data_ptr(), tensor.requires_grad, version

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ModuleState) and self.values == other.values


def _describe_call(arguments: Sequence[Any]) -> Hashable:
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    dtype = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    layouts = (
        (value.shape, value.stride(), value.dtype, value.requires_grad)
        if isinstance(value, Tensor)
        else value
        for value in arguments
    )
    return *modes, dtype, *layouts


def _is_capturable(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith(_CAPTURABLE_MODULES)
    return is_known and not _has_hooks(module) and "forward" not in vars(module)


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
