"""All that this package needs of torch's private API."""

import torch


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """Memory that torch does not own, as a tensor on `device`.

    The public `__cuda_array_interface__` would put a peer's memory on the peer's GPU, and each copy into it
    would then open a context there.
    """
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
