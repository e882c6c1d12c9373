"""PyTorch's attention as four linear layers that are called, so that each can be replaced."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, scaled_dot_product_attention

from warpfit.nn.factored import linear_on


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill_(mask, -torch.inf)


class SplitAttention(nn.Module):
    """It takes and returns what `torch.nn.MultiheadAttention` does."""

    # PyTorch's transformer layers read these, and then leave their fused path.
    in_proj_bias, _qkv_same_embed_dim = None, False

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = attention.embed_dim, attention.num_heads
        self.kdim, self.vdim, self.head_dim = attention.kdim, attention.vdim, attention.head_dim
        self.dropout, self.batch_first = attention.dropout, attention.batch_first
        if attention.in_proj_weight is None:
            weights = [attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight]
        else:
            weights = [*attention.in_proj_weight.chunk(3)]
        biases = [None] * 3 if attention.in_proj_bias is None else attention.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(linear_on, weights, biases)
        self.out_proj = linear_on(attention.out_proj.weight, attention.out_proj.bias)
        self.train(attention.training)

    def _by_heads(self, x: Tensor) -> Tensor:
        """As `(batch, heads, positions, head_dim)`."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise ValueError("is_causal only describes attn_mask, which must be given too")
        q, k, v = map(self._by_heads, (self.q_proj(query), self.k_proj(key), self.v_proj(value)))
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if attn_mask is None or is_causal else _additive(attn_mask, q)
        if mask is not None and mask.ndim == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).view(-1, 1, 1, k.shape[2])
            mask = padding if mask is None else mask + padding

        share, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            weights = dropout((scores if mask is None else scores + mask).softmax(3), share)
            y, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            y = scaled_dot_product_attention(q, k, v, mask, share, is_causal)
        y = y.transpose(1, 2).flatten(2)
        if query.ndim == 2:
            return self.out_proj(y[0]), None if weights is None else weights[0]
        return self.out_proj(y if self.batch_first else y.transpose(0, 1)), weights


def unfuse(module: nn.Module) -> None:
    """Make one of PyTorch's encoders call its layers. Its fused path would read their weights."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
