"""Small tensors to the host and back. Clocks are checked and searched there, after one wait."""

import torch
from torch import Tensor


def fetched(*tensors: Tensor | None) -> list[Tensor | None]:
    """Copy them all to the host at once."""
    # The widest come first, so that each starts at a multiple of its item size.
    given = sorted(
        {id(each): each for each in tensors if each is not None}.values(), key=lambda t: -t.itemsize
    )
    parts = [_as_bytes(each) for each in given]
    pieces = torch.cat(parts).cpu().split([len(part) for part in parts])
    copies = {
        id(each): piece.view(each.dtype).view(each.shape) for each, piece in zip(given, pieces, strict=True)
    }
    return [copies.get(id(each)) for each in tensors]


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)


def sent(tensor: Tensor, beside: Tensor) -> Tensor:
    """Put a tensor on another's device. From pinned memory, that does not wait for a GPU."""
    if not tensor.is_cpu or beside.is_cpu:
        return tensor
    return (tensor.contiguous().pin_memory() if beside.is_cuda else tensor).to(
        beside.device, non_blocking=beside.is_cuda
    )
