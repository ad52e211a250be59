"""A training loop that leaks memory, and catches one out-of-memory error.

It fits a 448 MiB GPU only by spilling. tests/recordings/ has a recording of it in each format.
"""

import contextlib

import torch

model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
predictions = []


def store_predictions(outputs):
    predictions.append(outputs.detach().clone())
    predictions[-1].data_ptr()  # keeps it on the GPU, whose blocks are all that is recorded


for step in range(12):
    outputs = model(torch.empty(64, 2048, device="cuda"))
    store_predictions(outputs)
    outputs.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 9:
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(1 << 45, dtype=torch.int8, device="cuda")
