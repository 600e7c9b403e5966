"""A stand-in training script: it fits one weight by gradient descent, and prints its loss."""

import argparse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.1)
learning_rate = parser.parse_args().lr
weight = 0.0
for _ in range(3):
    weight -= learning_rate * 4.2 * (weight - 1)
    print(f"val_loss={(weight - 1) ** 2:.4f}")
