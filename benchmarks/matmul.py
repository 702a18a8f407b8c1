"""Prints this machine's rates for large matrix products, in GFLOP/s: torch.mm's, and the best that we know."""

import json
import time

import torch

from launcher.pretrain.model.onednn import suits_onednn, times_transposed


def rate(product, left, right):
    times = []
    for _ in range(12):
        began = time.perf_counter()
        product(left, right)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * len(left) ** 3 / min(times) / 1e9


if __name__ == "__main__":
    size, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if torch.cuda.is_available() else (2048, {})
    matrices = [torch.randn(size, size, **options) for _ in range(2)]
    rates = [rate(product, *matrices) for product in [torch.mm] + [times_transposed] * suits_onednn(matrices[0])]
    print(json.dumps({"torch.mm": rates[0], "the fastest library": max(rates)}))
