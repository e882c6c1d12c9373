from torch import Tensor


def online_map(units: Tensor, places: Tensor, x: Tensor, schedule: Tensor) -> None:
    for sample, (rate, sharpness) in zip(x, schedule, strict=True):
        offsets = sample - units
        apart = (places - places[offsets.square().sum(1).argmin()]).square().sum(1, keepdim=True)
        units.addcmul_(offsets, rate * (-sharpness * apart).exp())
