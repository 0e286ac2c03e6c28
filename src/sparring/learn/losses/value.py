from torch import Tensor


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """Half the squared error at each position, with no gain from moving further than `clip`. Follows verl's code."""
    clipped = value.clamp(old_value - clip, old_value + clip)
    return (value - target).square().maximum((clipped - target).square()) / 2
