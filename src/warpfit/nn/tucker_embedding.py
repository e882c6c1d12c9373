from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from warpfit.data.inputs import checks
from warpfit.nn import factored


class TuckerEmbedding(nn.Module):
    """An embedding of low rank: a table of short rows, and a factor that expands them.

    Parameters
    ----------
    num_embeddings : int
        The number of rows.
    embedding_dim : int
        The length of a row, once it is expanded.
    rank : int
        The length of a stored row. It may not exceed `embedding_dim`.
    padding_idx : int, default=None
        A row that starts as zeros and gets no gradient, as in `torch.nn.Embedding`.
    device : str or torch.device, default=None
        Where the parameters are made. None is PyTorch's default device.
    dtype : torch.dtype, default=None
        The type of the parameters. None is PyTorch's default type.

    Attributes
    ----------
    core : torch.nn.Parameter
        The short rows, of shape `(num_embeddings, rank)`.
    factor : torch.nn.Parameter
        Of shape `(embedding_dim, rank)`.
    num_embeddings, embedding_dim, rank, padding_idx : int
        As given.

    See Also
    --------
    compress : Put these into a trained network, with the heads that share their weights.

    Examples
    --------
    >>> import torch
    >>> import warpfit as wf
    >>> layer = wf.nn.TuckerEmbedding(1000, 64, rank=8)
    >>> sum(p.numel() for p in layer.parameters())  # torch.nn.Embedding(1000, 64) has 64,000
    8512
    >>> layer(torch.tensor([[3, 1, 4]])).shape
    torch.Size([1, 3, 64])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int,
        *,
        padding_idx: int | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = rows = checks.at_least(num_embeddings, "num_embeddings", 1)
        self.embedding_dim = checks.at_least(embedding_dim, "embedding_dim", 1)
        self.rank = checks.at_least(rank, "rank", 1)
        if rank > embedding_dim:
            raise ValueError(f"rank {rank} must be at most embedding_dim, {embedding_dim}")
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise ValueError(f"padding_idx {padding_idx} is not one of the {rows} rows")
        self.padding_idx = padding_idx and padding_idx % rows
        self.core = nn.Parameter(torch.empty(rows, rank, device=device, dtype=dtype))
        self.factor = nn.Parameter(self.core.new_empty(embedding_dim, rank))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new random parameters, which give rows as long as a new `torch.nn.Embedding`'s."""
        self.core.normal_()
        self.factor.normal_(std=self.rank**-0.5)
        if self.padding_idx is not None:
            self.core[self.padding_idx] = 0

    @classmethod
    def _like(cls, layer: Any, rank: Any) -> Self:
        """With the options of `layer`, and its weights still to be set."""
        (rows, length), dtype = layer.weight.shape, layer.weight.dtype
        new = cls(rows, length, rank, padding_idx=layer.padding_idx, device="meta", dtype=dtype)
        return factored.materialise(layer, new)

    @torch.no_grad()
    def _assign(self, core: Tensor, factors: list[Tensor]) -> None:
        self.core.copy_(core.reshape(self.core.shape))
        self.factor.copy_(factors[0].reshape(self.factor.shape))

    def to_dense(self) -> Tensor:
        """Build the weight that `torch.nn.Embedding` would need for the same output.

        Returns
        -------
        torch.Tensor
            Of shape `(num_embeddings, embedding_dim)`. Gradients flow through it.
        """
        return self.core @ self.factor.T

    def forward(self, input: Tensor) -> Tensor:
        """Look up rows.

        Parameters
        ----------
        input : torch.Tensor
            Their indices, in any shape.

        Returns
        -------
        torch.Tensor
            Of shape `(*input.shape, embedding_dim)`.
        """
        rows = linear(embedding(input, self.core, self.padding_idx), self.factor)
        return rows.to(self.core.dtype)  # autocast leaves an embedding's type alone

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, rank={self.rank}"


class TiedHead(nn.Module):
    """A linear layer whose weight is a `TuckerEmbedding`, as a language model's last one often is.

    The embedding is not its child. So a `state_dict` has each tensor once, as safetensors demands.
    """

    embedding: TuckerEmbedding

    def __init__(self, embedding: TuckerEmbedding, bias: nn.Parameter | None) -> None:
        super().__init__()
        vars(self)["embedding"] = embedding
        self.in_features, self.out_features = embedding.embedding_dim, embedding.num_embeddings
        self.bias: nn.Parameter | None
        self.register_parameter("bias", bias)

    def to_dense(self) -> Tensor:
        return self.embedding.to_dense()

    def forward(self, input: Tensor) -> Tensor:
        return linear(input @ self.embedding.factor, self.embedding.core, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, rank={self.embedding.rank}"
