"""Prints this machine's best rate for large matrix products, in operations a second."""

import time

import torch

if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    size, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if on_gpu else (2048, {})
    left, right, product = (torch.randn(size, size, **options) for _ in range(3))
    times = []
    for _ in range(12):
        began = time.perf_counter()
        torch.mm(left, right, out=product)[0, 0].item()
        times.append(time.perf_counter() - began)
    print(2 * size**3 / min(times))
