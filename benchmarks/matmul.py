"""Prints this machine's rates for large matrix products, in GFLOP/s: torch.mm's, and the best that we know."""

import json
import time

import torch

from launcher.pretrain.model import native
from launcher.pretrain.model.onednn import has_onednn, onednn_linear


def gflops(product, left, right):
    """The best of several tries, for square matrices."""
    times = []
    for _ in range(12):
        began = time.perf_counter()
        product(left, right)[0, 0].item()  # Reading a number waits for the GPU.
        times.append(time.perf_counter() - began)
    return 2 * len(left) ** 3 / min(times) / 1e9


def main():
    if torch.cuda.is_available():
        left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    else:
        left, right = torch.randn(2, 2048, 2048)
    plain = gflops(torch.mm, left, right)
    others = {} if left.is_cuda else {onednn_linear: has_onednn(), native.product: native.can_be_built()}
    fastest = max([plain, *(gflops(product, left, right) for product, is_there in others.items() if is_there)])
    print(json.dumps({"torch.mm": plain, "the fastest library": fastest}))


if __name__ == "__main__":
    main()
