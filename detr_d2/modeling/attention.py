"""Multi-head attention."""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from detr_d2.device import compute_dtype
from detr_d2.modeling.linear import Linear


def shape_agnostic_attention() -> AbstractContextManager[object]:
    """Leaves out cuDNN's kernels, which take about a second to plan for each new shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def in_autocast_dtype(tensor: Tensor) -> Tensor:
    """For what several layers read, each of which would cast it again."""
    dtype = compute_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


class Attention(nn.Module):
    def __init__(self, d_model: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.q_proj = Linear(d_model, d_model)
        self.k_proj = Linear(d_model, d_model)
        self.v_proj = Linear(d_model, d_model)
        self.out_proj = Linear(d_model, d_model)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
    ) -> Tensor:
        """query [B, Q, D]; key, value [B, S, D]; attn_mask [B, 1, 1, S] is -inf at padding."""
        values = self._split_heads(self.v_proj(value))
        # The CPU's fused kernel does not use bf16 instructions, and takes 2 to 5 times as long.
        is_cpu_bf16 = values.is_cpu and values.dtype == torch.bfloat16
        if is_cpu_bf16 and values.requires_grad:
            attended = self.dropout(self.weights(query, key, attn_mask)) @ values
        else:
            queries, keys = map(self._split_heads, (self.q_proj(query), self.k_proj(key)))
            if is_cpu_bf16:  # without gradients, fp32 is as fast as the above, and more exact
                queries, keys, values = queries.float(), keys.float(), values.float()
                attn_mask = None if attn_mask is None else attn_mask.float()
            dropout = self.dropout.p if self.dropout.training else 0.0
            with torch.autocast("cpu", enabled=False):
                attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask, dropout)
        return self.out_proj(attended.transpose(1, 2).flatten(2))

    def weights(self, query: Tensor, key: Tensor, attn_mask: Tensor | None) -> Tensor:
        """How much each query attends to each key: [B, heads, Q, S]."""
        queries, keys = self._split_heads(self.q_proj(query)), self._split_heads(self.k_proj(key))
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(2, 3)
        if attn_mask is not None:
            scores = scores + attn_mask.to(scores.dtype)
        return scores.softmax(-1)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        batch, length = tokens.shape[:2]
        head_dim = self.q_proj.out_features // self.num_heads
        return tokens.reshape(batch, length, self.num_heads, head_dim).transpose(1, 2)
