"""What sketching one update costs on a GPU, for parameters of Qwen2.5-1.5B's shapes in fp32."""

import time

import torch

from ddp_lab.recorder.verify.sketch import of_tensor

LAYER = [(1536, 1536)] * 2 + [(256, 1536)] * 2 + [(8960, 1536)] * 2 + [(1536, 8960)] + [(1536,)] * 3 + [(256,)] * 2
tensors = [torch.randn(shape, device="cuda") for shape in [(151936, 1536), *LAYER * 28, (1536,)]]
held = torch.cuda.memory_allocated()
print(f"{sum(tensor.numel() for tensor in tensors) / 1e9:.2f}B elements in {len(tensors)} tensors")
for update in range(3):
    started = time.perf_counter()
    for tensor in tensors * 3:  # the weights before, the gradient, and the weights after
        of_tensor(tensor)[1].tolist()
    scratch_mib = (torch.cuda.max_memory_allocated() - held) / 2**20
    print(f"update {update}: {time.perf_counter() - started:.2f} s, at most {scratch_mib:.0f} MiB", flush=True)
