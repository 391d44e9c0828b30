"""Labels for losses whose positives lie on the diagonal of a batch."""

from __future__ import annotations

import torch

from outsan.errors import OutsanTypeError, OutsanValueError


def indices(like: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """The positions along one dimension of `like`: a new int64 tensor on its device.

    These are the labels of an in-batch contrastive loss, `cross_entropy(scores, indices(scores))`, made
    with no Python list and no copy from the host.

    Args:
        like: Gives the length and the device.
        dim: The dimension to count along. A negative one counts from the end.
    """
    if not isinstance(like, torch.Tensor):
        raise OutsanTypeError(f"indices takes a tensor, not a {type(like).__name__}. Pass the scores.")
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise OutsanTypeError(f"dim is a {type(dim).__name__}. Pass an int.")
    if not -like.ndim <= dim < like.ndim:
        raise OutsanValueError(
            f"A tensor of shape {tuple(like.shape)} has no dimension {dim}. Pass one that it has."
        )
    return torch.arange(like.shape[dim], device=like.device)
