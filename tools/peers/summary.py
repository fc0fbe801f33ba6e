"""Sums up a comparison: its cases, their means by group, and what failed. As a script, it prints a report again."""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from harness.names import TUNED, family, is_peer

Row = dict[str, Any]
Rows = dict[str, Row]


class Group(NamedTuple):
    pattern: str
    is_tuned: bool = False
    # The family of contenders to compare with, in the place of the fastest peer.
    peer: str | None = None

    def members(self, cases: Rows) -> Rows:
        """Gives the part of each of its cases' rows that holds the ratio, if there is one."""
        rows = {key: row for key, row in cases.items() if re.match(self.pattern, key)}
        return {key: row.get("tuned", {}) for key, row in rows.items()} if self.is_tuned else rows

    def ratios(self, cases: Rows) -> dict[str, float]:
        timed = {key: row for key, row in self.members(cases).items() if "ratio" in row}
        if not self.peer:
            return {key: row["ratio"] for key, row in timed.items()}
        times = {
            key: [it["us"] for name, it in row["contenders"].items() if family(name) == self.peer and "us" in it]
            for key, row in timed.items()
        }
        return {key: round(min(all_us) / timed[key]["us"], 3) for key, all_us in times.items() if all_us}


# An indented group is a part of the one above it.
GROUPS = {
    "MoE against SGLang": Group("moe/"),
    "  at 8192 tokens": Group("moe/.*/8192$"),
    "  at 1 token": Group("moe/.*/1$"),
    "bf16 GEMM against cuBLAS": Group("gemm-bf16/"),
    "random bf16 GEMM, no table": Group("gemm-random/"),
    "FP8 GEMM against DeepGEMM": Group("gemm-fp8/"),
    "int8 GEMM against _int_mm": Group("gemm-int8/"),
    "int4 GEMM against Marlin": Group("gemm-int4/"),
    "int4 MoE against Marlin": Group("moe-int4/"),
    "FP8 GEMM against _scaled_mm": Group("gemm-fp8_channel/"),
    "strided GEMM against dense": Group("gemm-strided/"),
    "user kernels, no table": Group("user/"),
    "user kernels, tuned": Group("user/", is_tuned=True),
    "flash attention, no table": Group("flash/"),
    "flash attention, tuned": Group("flash/", is_tuned=True),
    "edits of a GEMM, no table": Group("edits/"),
    # The plain GEMM is its own peer, and the peers of the two others run on other matrix instructions.
    "  of the spelling alone": Group("edits/(?!(base|fp8one|t?f32)$)"),
    "attention prefill": Group("attention-prefill/"),
    "  prefill on the same pages": Group("attention-prefill/", peer="fa3_paged"),
    "attention prefill, tuned": Group("attention-prefill/", is_tuned=True),
    "attention decode": Group("attention-decode/"),
    "  decode on the same pages": Group("attention-decode/", peer="fa3_paged"),
    "attention decode, tuned": Group("attention-decode/", is_tuned=True),
    "FP8 cache against 16 bits": Group("attention-decode-fp8/"),
    "NVFP4 cache against 16 bits": Group("attention-decode-nvfp4/"),
    "MLA decode": Group("mla-decode/"),
    "sparse prefill": Group("sparse-prefill/"),
    "sparse decode": Group("sparse-decode/"),
    "gated delta rule": Group("gated-delta-"),
    "gated delta rule, tuned": Group("gated-delta-", is_tuned=True),
    "MXFP4 MoE": Group("mxfp4/"),
    "grouped bf16 MoE": Group("grouped/"),
}


def lost_contenders(row: Row) -> Rows:
    """Gives those that failed, less the configs of a peer that was timed with another: not every config fits a card."""
    contenders = row.get("contenders", {})
    timed = {family(name) for name, known in contenders.items() if "us" in known}
    return {name: known for name, known in contenders.items() if "failed" in known and family(name) not in timed}


def groups(cases: Rows) -> Rows:
    """Failed cases and lost peers are counted beside a group's mean, which must not pass for the whole group's."""
    found = {}
    for name, group in GROUPS.items():
        if ratios := group.ratios(cases):
            worst = min(ratios, key=ratios.__getitem__)
            found[name] = {
                "cases": len(ratios),
                "failed": len(group.members(cases)) - len(ratios),
                "lacking_a_peer": sum(any(map(is_peer, lost_contenders(cases[key]))) for key in ratios),
                "geometric_mean": round(statistics.geometric_mean(ratios.values()), 3),
                "worst": ratios[worst],
                "worst_case": worst,
            }
    return found


def failures(cases: Rows) -> list[str]:
    """Gives a line for each distinct reason, since one missing package fails the same way in many cases."""
    places: dict[str, list[str]] = {}
    for key, row in cases.items():
        sides = {f"{key} {name}": it for name, it in ({TUNED: row.get("tuned", {})} | lost_contenders(row)).items()}
        for place, side in ({key: row} | sides).items():
            if "failed" in side:
                places.setdefault(side["failed"], []).append(place)
    return [f"{', '.join(where)} FAILED: {reason}" for reason, where in places.items()]


def figure(row: Row, field: str, width: int, digits: int) -> str:
    return f"{row[field]:{width}.{digits}f}" if field in row else f"{'FAILED' if 'failed' in row else '-':>{width}}"


def case_lines(cases: Rows, width: int) -> list[str]:
    is_tuned = any("tuned" in row for row in cases.values())
    tuned = f" {'tuned, us':>10} {'ratio':>6}" if is_tuned else ""
    lines = [f"{'case':{width}} {'ours, us':>10} {'peer, us':>10} {'ratio':>6}{tuned}  peer"]
    for key, row in cases.items():
        figures = [figure(row, "us", 10, 1), figure(row, "peer_us", 10, 1), figure(row, "ratio", 6, 3)]
        if is_tuned:
            figures += [figure(row.get("tuned", {}), "us", 10, 1), figure(row.get("tuned", {}), "ratio", 6, 3)]
        lines.append(f"{key:{width}} {' '.join(figures)}  {row.get('peer', '')}".rstrip())
    return lines


def rate_lines(cases: Rows, width: int, read_tb_s: float | None) -> list[str]:
    """For decode, our share of the yardstick's bandwidth and our rate of arithmetic."""
    lines = [f"{'rates':{width}} {'bandwidth':>10} {'TFLOP/s':>10}"]
    for key, row in cases.items():
        if "-decode" in key and "us" in row and read_tb_s:
            share = row["bytes"] / row["us"] / 1e6 / read_tb_s
            lines.append(f"{key:{width}} {share:10.1%} {row['flops'] / row['us'] / 1e6:10.1f}")
    return lines


def group_lines(cases: Rows, width: int) -> list[str]:
    lines = [f"{'group':{width}} {'cases':>10} {'geo. mean':>10} {'worst':>6}"]
    for name, group in groups(cases).items():
        figures = f"{group['cases']:10} {group['geometric_mean']:10.3f} {group['worst']:6.3f}  {group['worst_case']}"
        failed = f" ({group['failed']} more FAILED)" if group["failed"] else ""
        lacking = f" (a peer FAILED in {group['lacking_a_peer']})" if group["lacking_a_peer"] else ""
        lines.append(f"{name:{width}} {figures}{failed}{lacking}")
    return lines


def text(report: dict[str, Any]) -> str:
    cases = report["cases"]
    width = max(28, *map(len, cases))
    rates = rate_lines(cases, width, report["read_tb_s"])
    tables = ["failures", *failures(cases)], case_lines(cases, width), rates, group_lines(cases, width)
    return "\n\n".join("\n".join(lines) for lines in tables if lines[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="what compare.py wrote")
    print(text(json.loads(parser.parse_args().report.read_text())))


if __name__ == "__main__":
    main()
