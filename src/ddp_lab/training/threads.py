"""The threads that work beside the loop."""

from concurrent.futures import ThreadPoolExecutor

import torch


def side_thread(device: torch.device, name: str) -> ThreadPoolExecutor:
    def select_device() -> None:
        if device.type == "cuda":  # else its first CUDA call would open a context on GPU 0
            torch.cuda.set_device(device)

    return ThreadPoolExecutor(1, f"ddp_lab {name}", select_device)
