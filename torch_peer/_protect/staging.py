"""Copies a tensor from one GPU to another through the host, in pieces."""

from collections.abc import Callable, Iterator

import torch

from _torch_peer.errors import PeerError

#: The most that a copy holds at a time on the host, and beside the tensors on either GPU.
PIECE_BYTES = 16 << 20

#: Torch's own `copy_`, given the target and the source. It blocks if either is on the host.
Copy = Callable[[torch.Tensor, torch.Tensor], object]


def copy_through_host(target: torch.Tensor, source: torch.Tensor, copy: Copy) -> None:
    """Does what ``target.copy_(source)`` does, without crossing the link between their GPUs.

    Each half runs on its device's current stream, and the first ends before the second starts.
    So the copy follows the work queued on both streams, and precedes what is queued after it.

    Raises:
        PeerError: if either stream is capturing a graph.
    """
    _refuse_during_capture(target, source)
    if target.is_quantized or source.is_quantized:  # their scales cannot be cut in pieces
        copy(target, source.cpu())
        return
    source = source.expand(target.shape)
    if target.numel() == 0:
        return
    # In the order of the target's memory, so that the pieces of a dense tensor are dense too.
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    most_elements = PIECE_BYTES // source.element_size()
    pieces = _pieces(target.permute(order), source.permute(order), most_elements)
    # One for all pieces, as malloc may keep several that were freed in turn.
    buffer = torch.empty(min(source.numel(), most_elements), dtype=source.dtype, device="cpu")
    for target_piece, source_piece in pieces:
        _copy_piece(target_piece, _without_repeats(source_piece), buffer, copy)


def _refuse_during_capture(target: torch.Tensor, source: torch.Tensor) -> None:
    for device in (source.device, target.device):
        module = torch.get_device_module(device)
        if not hasattr(module, "is_current_stream_capturing"):  # then it has no graphs
            continue
        with module.device(device):
            if module.is_current_stream_capturing():
                raise PeerError(
                    f"cannot copy from {source.device} to {target.device} while a graph is being "
                    "captured: their link is faulty, and a copy through the host cannot be "
                    "captured. Copy outside the graph, or use GPUs that 'torch-peer select' names"
                )


def _pieces(
    target: torch.Tensor, source: torch.Tensor, most_elements: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cuts two tensors of one shape into matching views, of at most so many elements."""
    if target.numel() <= most_elements:
        yield target, source
        return
    row_size = target.numel() // len(target)
    if row_size > most_elements:
        for row in range(len(target)):
            yield from _pieces(target[row], source[row], most_elements)
    else:
        rows = most_elements // row_size
        yield from zip(target.split(rows), source.split(rows), strict=True)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Undoes a broadcast, so that each element travels once."""
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(dimension, 0, 1)
    return tensor


def _copy_piece(
    target: torch.Tensor, source: torch.Tensor, buffer: torch.Tensor, copy: Copy
) -> None:
    # Torch's copy to the host applies these bits twice if the source is not dense.
    source = source.resolve_conj().resolve_neg()
    layout = torch.empty_like(source, device="meta")  # dense, and in the source's own order
    on_host = buffer.as_strided(layout.shape, layout.stride())
    copy(on_host, source)
    is_alike = on_host.dtype == target.dtype and on_host.shape == target.shape
    if is_alike and on_host.is_contiguous() and target.is_contiguous():
        copy(target, on_host)
        return
    # The GPU converts and broadcasts, as in a direct copy. The host may round in another way.
    beside_target = torch.empty_like(on_host, device=target.device)
    copy(beside_target, on_host)
    copy(target, beside_target)
