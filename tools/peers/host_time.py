"""Times the host's part of a call of `fused_experts`, with addresses that it has seen and with new ones."""

import statistics
import time

import torch

import tilewright

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
CALLS, BURST = 2000, 20


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def median_us(inputs: list[torch.Tensor], others: tuple[torch.Tensor, ...]) -> float:
    """The GPU catches up between bursts, so that no launch waits for room in its queue."""
    times = []
    for number, x in enumerate(inputs):
        if number % BURST == 0:
            torch.cuda.synchronize()
        began = time.perf_counter()
        tilewright.fused_experts(x, *others)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def main() -> None:
    weights = randn(EXPERTS, 2 * INNER, HIDDEN), randn(EXPERTS, HIDDEN, INNER)
    for tokens in (1, 16, 128):
        scores, ids = randn(tokens, EXPERTS).float().topk(TOP_K)
        others, (first, *fresh) = (*weights, scores, ids.int()), randn(1 + CALLS, tokens, HIDDEN)
        seen, new = median_us([first] * CALLS, others), median_us(fresh, others)
        print(f"{tokens} tokens: {seen:.1f} µs with addresses seen before, {new:.1f} µs with new ones")


if __name__ == "__main__":
    main()
