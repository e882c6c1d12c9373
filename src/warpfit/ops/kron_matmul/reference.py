from torch import Tensor


def kron_matmul(
    given: tuple[int, int],
    transposed: bool,
    x: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    left, right = (left.T, right.T) if transposed else (left, right)
    rows = (left @ x.view(-1, *given) @ right.T).flatten(1)
    out.copy_((rows if bias is None else rows + bias).view_as(out))
