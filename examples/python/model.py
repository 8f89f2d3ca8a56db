"""A PyTorch program that knows nothing of us: `tokenspeed-bench record -- python model.py`."""

import torch
from torch import nn

has_gpu = torch.cuda.is_available()
steps = 2000 if has_gpu else 200

torch.set_default_device("cuda" if has_gpu else "cpu")
torch.set_default_dtype(torch.bfloat16)
torch.set_grad_enabled(False)

block = nn.Sequential(
    nn.RMSNorm(4096), nn.Linear(4096, 14336, bias=False), nn.SiLU(), nn.Linear(14336, 4096, bias=False)
)
prompt = torch.randn(512, 4096)
with torch.profiler.record_function("prefill"):
    token = block(prompt)[-1:]
with torch.profiler.record_function("decode"):
    for _ in range(steps):
        token = block(token)
print(token.norm().item())
