from torch import Tensor


def ttv(partial: Tensor, factor: Tensor) -> Tensor:
    if partial.shape[3] == 1:  # one product for each column, not for each of its rows
        return (factor[:, None, :] @ partial[..., 0].mT).mT
    return (factor[:, None, None, :] @ partial)[:, :, 0]
