from torch import Tensor


def kron_matmul(
    given: tuple[int, int],
    transposed: bool,
    x: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
) -> Tensor:
    left, right = (left.T, right.T) if transposed else (left, right)
    out = (left @ x.view(-1, *given) @ right.T).flatten(1)
    return out if bias is None else out + bias
