"""Sums up a comparison: its cases, and their means by group."""

import re
import statistics
from typing import Any

Rows = dict[str, dict[str, Any]]

GROUPS = {
    "MoE against SGLang": "moe/",
    "  at 8192 tokens": "moe/.*/8192$",
    "  at 1 token": "moe/.*/1$",
    "bf16 GEMM against cuBLAS": "gemm-bf16/",
    "FP8 GEMM against DeepGEMM": "gemm-fp8/",
}


def groups(cases: Rows) -> Rows:
    """A case that failed is counted beside its group's mean, so that the mean cannot pass for the whole group's."""
    found = {}
    for name, pattern in GROUPS.items():
        members = {key: row for key, row in cases.items() if re.match(pattern, key)}
        ratios = {key: row["ratio"] for key, row in members.items() if "ratio" in row}
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            found[name] = {
                "cases": len(ratios),
                "failed": len(members) - len(ratios),
                "geometric_mean": round(statistics.geometric_mean(ratios.values()), 3),
                "worst": ratios[worst],
                "worst_case": worst,
            }
    return found


def text(cases: Rows) -> str:
    paired = [f"{'case':28} {'ours, us':>10} {'peer, us':>10} {'ratio':>6}  peer"]
    failed = []
    for key, row in cases.items():
        if "failed" in row:
            failed.append(f"{key:28} FAILED: {row['failed']}")
        else:
            paired.append(f"{key:28} {row['us']:10.1f} {row['peer_us']:10.1f} {row['ratio']:6.3f}  {row['peer']}")
    means = [f"{'group':28} {'cases':>10} {'geo. mean':>10} {'worst':>6}"]
    for name, group in groups(cases).items():
        figures = f"{group['cases']:10} {group['geometric_mean']:10.3f} {group['worst']:6.3f}  {group['worst_case']}"
        means.append(f"{name:28} {figures}" + (f" ({group['failed']} more FAILED)" if group["failed"] else ""))
    return "\n\n".join("\n".join(lines) for lines in (paired, means, ["failures", *failed]) if lines[1:])
