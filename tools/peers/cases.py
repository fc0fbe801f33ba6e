"""The shapes that are measured. `tilewright bench` has the same ones under the same names."""

# (M, N, K): out[M, N] = a[M, K] @ w[N, K].T
GEMM_BF16 = [
    (16, 6144, 4096),
    (128, 6144, 4096),
    (1024, 6144, 4096),
    (4096, 4096, 4096),
    (4096, 28672, 4096),
    (8192, 8192, 8192),
]
GEMM_FP8 = [(m, n, k) for m in (64, 4096) for n, k in ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))]
# name: (format, experts, intermediate size per rank, hidden size, top-k)
MOE = {
    "qwen3-30b-a3b": ("bf16", 128, 768, 2048, 8),
    "mixtral-tp2": ("bf16", 8, 7168, 4096, 2),
    "mimo-v2.5-pro-tp4": ("fp8", 384, 512, 6144, 8),
    "deepseek-v3-tp8": ("fp8", 256, 256, 7168, 8),
}
TOKENS = [1, 16, 128, 1024, 8192]
