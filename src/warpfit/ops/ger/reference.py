from torch import Tensor


def ger(a: Tensor, x: Tensor, y: Tensor, alpha: complex) -> None:
    a.addcmul_(x.unsqueeze(1), y, value=alpha)
