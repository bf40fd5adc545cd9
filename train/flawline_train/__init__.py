"""Datasets, networks, training and evaluation."""

import os

# PyTorch reads this at its first allocation. Without huge pages, page faults take a third of a CPU training step.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
