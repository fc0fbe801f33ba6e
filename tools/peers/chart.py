"""Draws the ratios in a compare.json as an SVG: python3 tools/peers/chart.py compare.json > docs/performance.svg"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import summary

WIDTH, LABELS, MARGIN, ROW = 720, 250, 50, 18
FASTER, SLOWER, INK, GRID = "#1f6fb5", "#c8551b", "#222", "#ddd"


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def chart(report: dict[str, Any]) -> Iterator[str]:
    # Indented groups are parts of another.
    groups = {
        name: members
        for name, group in summary.GROUPS.items()
        if not name.startswith(" ") and (members := group.ratios(report["cases"]))
    }
    ratios = [ratio for members in groups.values() for ratio in members.values()]
    # The axis counts in tenths, and has a line at every `step` of them.
    low, high = int(min([1, *ratios]) * 10), int(max([1, *ratios]) * 10)
    step = next((it for it in (1, 2, 5) if high - low <= 12 * it), 10)
    first, last = (low // step - 1) * step, (high // step + 1) * step

    def at(ratio: float) -> float:
        return LABELS + (ratio * 10 - first) / (last - first) * (WIDTH - LABELS - MARGIN)

    height = ROW * (len(ratios) + 2 * len(groups) + 4)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">'
    yield f'<rect width="100%" height="100%" fill="#fff"/><g font-family="sans-serif" font-size="12" fill="{INK}">'
    yield text(12, 22, f"The peer's time over Tilewright's, on an {report['gpu']}. Above 1 is faster.", weight="bold")
    for tenth in range(max(first, 0), last + 1, step):
        x = at(tenth / 10)
        yield f'<path d="M{x:.1f} {3 * ROW}V{height - 10}" stroke="{INK if tenth == 10 else GRID}"/>'
        yield text(x, 3 * ROW - 5, f"{tenth / 10:.1f}", "middle")
    y = 2 * ROW
    for name, members in groups.items():
        y += 2 * ROW
        yield text(12, y, name, weight="bold")
        for key, ratio in members.items():
            y += ROW
            left, right = sorted((at(1), at(ratio)))
            colour = FASTER if ratio >= 1 else SLOWER
            yield text(24, y, key.partition("/")[2])
            yield f'<rect x="{left:.1f}" y="{y - 10}" width="{right - left:.1f}" height="12" fill="{colour}"/>'
            yield text(right + 4, y, f"{ratio:.3f}") if ratio >= 1 else text(left - 4, y, f"{ratio:.3f}", "end")
    yield "</g></svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="what compare.py wrote")
    print("\n".join(chart(json.loads(parser.parse_args().report.read_text()))))


if __name__ == "__main__":
    main()
