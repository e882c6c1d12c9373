import torch
from torch import Tensor

from warpfit.ops.als_update.models import VANISHED, Models


def als_update(models: Models, mode: int, product: Tensor, gain: Tensor) -> None:
    relaxation, damping = models.controls[:, :, None, None].unbind(1)
    models.grams[mode] = 1
    normal = models.grams.prod(0)
    diagonal = normal.diagonal(dim1=1, dim2=2)
    diagonal += models.ridge
    scaled = models.factors[mode] * models.weights.unsqueeze(2)
    slope = torch.baddbmm(product.double(), normal, scaled, alpha=-1)
    diagonal += damping[:, 0]
    step = torch.cholesky_solve(slope, torch.linalg.cholesky(normal))

    step *= relaxation
    torch.sum(step * (slope * (2 - relaxation) + step * damping), (1, 2), out=gain)
    scaled += step

    gram = scaled @ scaled.mT
    squares = gram.diagonal(dim1=1, dim2=2)
    shrink = torch.where(squares > VANISHED, squares.rsqrt(), 0)
    torch.mul(squares, shrink, out=models.weights)
    torch.mul(scaled, shrink.unsqueeze(2), out=models.factors[mode])
    torch.mul(gram * shrink.unsqueeze(2), shrink.unsqueeze(1), out=models.grams[mode])
