"""How a batch leaves a loader's worker: packed into one memory file.

PyTorch would pass each tensor through /dev/shm, with a descriptor of its own. When either runs out,
the batch is dropped, and the trainer waits for ever.
"""

import io
import math
import pickle
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor

_ALIGNMENT, _BLOCK = 64, 2**16  # bytes
_SMALL = 2**15  # bytes. A smaller tensor is copied, so that holding on to it frees the batch

_Place = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]  # offset, type, shape, strides


@dataclass
class PackedBatch:
    """The file holds the large tensors' bytes, and then a pickle of everything else."""

    descriptor: int  # the same in the trainer and in the workers that it forked
    tensor_bytes: int

    @classmethod
    def of(cls, batch: Any, descriptor: int) -> "PackedBatch":
        with open(descriptor, "wb", closefd=False) as file:
            file.seek(0)
            rest = io.BytesIO()
            _Packer(rest, file).dump(batch)
            tensor_bytes = file.tell()
            file.write(rest.getbuffer())
        return cls(descriptor, tensor_bytes)

    def unpack(self, pinned: bool = False) -> Any:
        """Once only, as it empties the file. The large tensors are views of one buffer."""
        buffer = torch.empty(self.tensor_bytes, dtype=torch.uint8, pin_memory=pinned)
        with open(self.descriptor, "r+b", closefd=False) as file:
            file.seek(0)
            file.readinto(buffer.numpy().data)
            batch = _Unpacker(file, buffer).load()
            file.truncate(0)
        return batch

    def pin_memory(self) -> Any:
        """`DataLoader` calls this in a thread of its own."""
        return self.unpack(pinned=True)


class _Packer(pickle.Pickler):
    def __init__(self, pickle_file: BinaryIO, tensor_file: BinaryIO) -> None:
        super().__init__(pickle_file, pickle.HIGHEST_PROTOCOL)
        self.tensor_file = tensor_file

    def persistent_id(self, tensor: Any) -> _Place | None:
        if type(tensor) is not Tensor or tensor.is_sparse or tensor.nbytes < _SMALL:
            return None
        has_gaps = not tensor.permute(tensor.dim_order()).is_contiguous()
        dense = tensor.detach().contiguous() if has_gaps else tensor.detach()
        file = self.tensor_file
        offset = file.seek(-file.tell() % _ALIGNMENT, io.SEEK_CUR)
        content = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        for start in range(0, len(content), _BLOCK):
            block = content[start : start + _BLOCK]
            if block.view(bool).any():
                file.write(block.data)
            else:  # most of a mask; a hole in the file reads as zeros, and takes no memory
                file.seek(len(block), io.SEEK_CUR)
        return offset, dense.dtype, tuple(dense.shape), dense.stride()


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: BinaryIO, buffer: Tensor) -> None:
        super().__init__(file)
        self.buffer = buffer

    def persistent_load(self, place: _Place) -> Tensor:
        offset, dtype, shape, strides = place
        end = offset + math.prod(shape) * dtype.itemsize
        return self.buffer[offset:end].view(dtype).as_strided(shape, strides)
