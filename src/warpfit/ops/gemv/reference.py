from collections.abc import Callable

import torch
from torch import Tensor

# In place. The order is that of `Activation` in gemv.cu.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda values: values,
    "relu": Tensor.relu_,
    "sigmoid": Tensor.sigmoid_,
    "tanh": Tensor.tanh_,
}


def gemv(a: Tensor, x: Tensor, bias: Tensor | None, activation: str, out: Tensor) -> None:
    if bias is None:
        torch.mv(a, x, out=out)
    else:
        torch.addmv(bias, a, x, out=out)
    ACTIVATIONS[activation](out)
