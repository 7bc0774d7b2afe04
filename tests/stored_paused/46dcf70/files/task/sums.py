
import random

import torch
from network import network

import staticfire


class Noisy:
    def __init__(self, inputs):
        self.inputs = inputs

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        x = self.inputs[row]
        return {"x": x + 0.01 * torch.randn(4) + 0.01 * random.random(), "y": x.sum(0, keepdim=True)}


class Sums(staticfire.Task):
    width: int = 8
    """Of the hidden layer."""
    norm: bool = True

    metrics = [staticfire.Metric("mean_error", "metres")]
    defaults = {"lr": 0.02, "batch": 16}

    def model(self):
        return network(self.width, self.norm)

    def datasets(self, data):
        self.rows = int((data / "count.txt").read_text()) if data else 200
        return Noisy(torch.randn(self.rows, 4)), Noisy(torch.randn(50, 4))

    def loss(self, model, batch):
        return (model(batch["x"]) - batch["y"]).square().mean()

    def evaluate(self, model, batch):
        return {"mean_error": (model(batch["x"]) - batch["y"]).abs().mean()}

    def blocks(self, model):
        return [model[0]]
