"""Moves a tensor from one GPU to another. It knows nothing of torch_peer."""

import torch

tensor = torch.tensor([1.0, 2.0, 3.0]).to("cuda:0")
print("cuda:0 to cuda:2:", tensor.to("cuda:2").tolist())
