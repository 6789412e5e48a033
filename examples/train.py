"""Trains a small classifier on two interleaved spirals, and resumes from its last checkpoint."""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import nn


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(count) % 2
    radius = torch.rand(count)
    angle = 3 * math.pi * radius + math.pi * labels
    points = torch.stack([angle.cos(), angle.sin()], dim=1) * radius[:, None]
    return points + 0.02 * torch.randn(count, 2), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--pause", type=float, default=0, help="seconds to rest after each epoch")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(device)}")
    points, labels = (tensor.to(device) for tensor in spirals(2048))
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    checkpoint = Path("checkpoints/model.pt")
    checkpoint.parent.mkdir(exist_ok=True)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]
        print(f"resuming after epoch {done}")

    for epoch in range(done + 1, arguments.epochs + 1):
        order = torch.randperm(len(points), generator=torch.Generator().manual_seed(epoch))
        losses = []
        for batch in order.to(device).split(64):
            loss = nn.functional.cross_entropy(model(points[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, checkpoint.with_suffix(".tmp"))
        checkpoint.with_suffix(".tmp").replace(checkpoint)
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
        time.sleep(arguments.pause)


if __name__ == "__main__":
    main()
