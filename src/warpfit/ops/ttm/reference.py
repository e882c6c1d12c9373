import torch
from torch import Tensor


def ttm(x: Tensor, matrix: Tensor, columns_first: bool) -> Tensor:
    before, _, after = x.shape
    if after == 1:  # one large product, not `before` matrix-vector products
        rows = x[:, :, 0]
        return (matrix @ rows.T if columns_first else rows @ matrix.T).unsqueeze(2)
    product = torch.bmm(matrix.expand(before, -1, -1), x)
    return product.transpose(0, 1).contiguous() if columns_first else product
