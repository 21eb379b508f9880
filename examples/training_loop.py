"""Train a quantised network with your own loop, and write exactly what you trained.

python training_loop.py out/ [cuda]
"""

import sys

import torch
from torch.nn import functional as F

import edge8
from edge8.models import load_digits, train_digits


def train(network, images, labels, device, epochs=3):
    network.to(device).train()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows].to(device)), labels[rows].to(device)).backward()
            optimizer.step()
    return network.eval()


def quantize(out, device="cpu"):
    torch.manual_seed(0)
    images, labels, test_images, test_labels = map(torch.from_numpy, load_digits())
    network = edge8.prepare(train_digits("silu"), images, "litert", precision="int8")
    train(network, images, labels, device)
    # The report compares with the float model, from which training may rightly have moved away.
    budget = edge8.Budget(max_drop=2)
    result = edge8.quantize(
        network,
        images,
        data_labels=labels,
        validate=test_images,
        labels=test_labels,
        budget=budget,
        out=out,
    )
    return network, result


if __name__ == "__main__":
    print(quantize(*sys.argv[1:])[1].report)
