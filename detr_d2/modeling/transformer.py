"""DETR's encoder and decoder. Position encodings join queries and keys at every layer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from detr_d2.modeling.attention import (
    Attention,
    in_autocast_dtype,
    shape_agnostic_attention,
)
from detr_d2.modeling.linear import Linear
from detr_d2.modeling.weight_casts import WeightCasts


class _Layer(nn.Module):
    """What encoder and decoder layers share: self-attention and a feed-forward block."""

    def __init__(
        self, d_model: int, nhead: int, dim_feedforward: int, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.self_attn = Attention(d_model, nhead, dropout)
        self.self_norm = nn.LayerNorm(d_model)
        self.linear1 = Linear(d_model, dim_feedforward)
        self.linear2 = Linear(dim_feedforward, d_model)
        self.ffn_norm = nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)

    def residual(self, x: Tensor, norm: nn.Module, block: Callable[[Tensor], Tensor]) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(block(norm(x)))
        return norm(x + self.dropout(block(x)))

    def attend_to_self(self, x: Tensor, pos: Tensor, attn_mask: Tensor | None) -> Tensor:
        def block(tokens: Tensor) -> Tensor:
            with_pos = in_autocast_dtype(tokens + pos)
            return self.self_attn(with_pos, with_pos, tokens, attn_mask)

        return self.residual(x, self.self_norm, block)

    def feed_forward(self, x: Tensor) -> Tensor:
        def block(tokens: Tensor) -> Tensor:
            first: nn.Module = self.linear1  # a user may have replaced or wrapped it
            hidden = first(tokens, relu=True) if type(first) is Linear else first(tokens).relu()
            return self.linear2(self.dropout(hidden))

        return self.residual(x, self.ffn_norm, block)


class TransformerEncoderLayer(_Layer):
    def forward(self, x: Tensor, pos: Tensor, attn_mask: Tensor | None) -> Tensor:
        return self.feed_forward(self.attend_to_self(x, pos, attn_mask))


class TransformerDecoderLayer(_Layer):
    def __init__(
        self, d_model: int, nhead: int, dim_feedforward: int, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__(d_model, nhead, dim_feedforward, dropout, pre_norm)
        self.cross_attn = Attention(d_model, nhead, dropout)
        self.cross_norm = nn.LayerNorm(d_model)

    def forward(
        self, x: Tensor, query_pos: Tensor, keys: Tensor, memory: Tensor, attn_mask: Tensor | None
    ) -> Tensor:
        def attend_to_memory(tokens: Tensor) -> Tensor:
            return self.cross_attn(tokens + query_pos, keys, memory, attn_mask)

        x = self.attend_to_self(x, query_pos, None)
        x = self.residual(x, self.cross_norm, attend_to_memory)
        return self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(
        self,
        *,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float,
        pre_norm: bool,
    ) -> None:
        super().__init__()
        options = (d_model, nhead, dim_feedforward, dropout, pre_norm)
        self.encoder = nn.ModuleList(
            TransformerEncoderLayer(*options) for _ in range(encoder_layers)
        )
        self.encoder_norm = nn.LayerNorm(d_model) if pre_norm else nn.Identity()
        self.decoder = nn.ModuleList(
            TransformerDecoderLayer(*options) for _ in range(decoder_layers)
        )
        self.decoder_norm = nn.LayerNorm(d_model)
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                # The paper's code draws q, k and v as one [3D, D] matrix, hence a smaller spread.
                joint = name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
                nn.init.xavier_uniform_(parameter, gain=0.5**0.5 if joint else 1.0)
            elif name.endswith("proj.bias"):
                nn.init.zeros_(parameter)
        self.weight_casts = WeightCasts([m for m in self.modules() if isinstance(m, Linear)])

    def forward(
        self, tokens: Tensor, pos: Tensor, query_pos: Tensor, attn_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """tokens, pos [B, S, D]; query_pos [B, Q, D] -> states [L, B, Q, D] and memory."""
        attn_mask = None if attn_mask is None else in_autocast_dtype(attn_mask)
        with self.weight_casts.applied(tokens.device.type), shape_agnostic_attention():
            memory = tokens.float()  # the residual stream stays in fp32 under autocast
            for layer in self.encoder:
                memory = layer(memory, pos, attn_mask)
            memory = self.encoder_norm(memory)

            keys, values = in_autocast_dtype(memory + pos), in_autocast_dtype(memory)
            states = [torch.zeros_like(query_pos)]
            for layer in self.decoder:
                states.append(layer(states[-1], query_pos, keys, values, attn_mask))
        return self.decoder_norm(torch.stack(states[1:])), memory
