"""Times the peers (cuBLAS, DeepGEMM, SGLang's Triton fused MoE) on the benchmark's cases.

Every peer's output is checked against a float32 reference before it is timed. method.py has the method.
"""

import argparse
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from cases import GEMM_BF16, GEMM_FP8, MOE, TOKENS
from gemm import gemm_bf16, gemm_fp8
from method import Case, Timer, jit, randn
from moe import Config, Moe, moe_case
from packages import HERE
from retune import precompile_all, retune

# Cases come layer by layer, and a layer's weights serve all its token counts.
layer = functools.lru_cache(maxsize=1)(Moe)


def best_configs() -> dict[str, list[Config]]:
    return dict(json.loads((HERE / "sglang-best.json").read_text()))


def all_cases(configs: dict[str, list[Config]], tune: bool = False) -> dict[str, Callable[[], Case]]:
    """How to build each case, by its name. With `tune`, building one first chooses its entry of `configs` anew."""

    def moe(name: str, m: int) -> Case:
        if tune:
            configs[f"{name}/{m}"] = retune(layer(name), name, m)
        return moe_case(layer(name), m, configs[f"{name}/{m}"])

    return {
        **{f"gemm-bf16/{m}x{n}x{k}": functools.partial(gemm_bf16, m, n, k) for m, n, k in GEMM_BF16},
        **{f"gemm-fp8/{m}x{n}x{k}": functools.partial(gemm_fp8, m, n, k) for m, n, k in GEMM_FP8},
        **{f"moe/{name}/{m}": functools.partial(moe, name, m) for name in MOE for m in TOKENS},
    }


def machine() -> dict[str, Any]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}


@jit
def read_kernel(source: tl.tensor, sums: tl.tensor) -> None:
    at = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(source + at).to(tl.float32)))


def read_tb_s() -> float:
    source, sums = randn(1 << 30), torch.empty(1 << 17, device="cuda")
    return round(2 * len(source) / Timer([lambda: read_kernel[(len(sums),)](source, sums)]).us() / 1e6, 2)


def measure(case: Case) -> dict[str, float]:
    times = {case.peer: case.timer.us(), **{name: build().us() for name, build in case.partial.items()}}
    return {"flops": case.flops, "bytes": case.bytes, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    parser.add_argument("--retune", action="store_true", help="choose SGLang's configs again (minutes)")
    parser.add_argument("--out", default="peers.json")
    args = parser.parse_args()
    torch.manual_seed(0)
    configs = best_configs()
    report = {**machine(), "read_tb_s": read_tb_s(), "cases": {}, "sglang_configs": configs}
    if args.retune:
        wanted = [(name, m) for name in MOE for m in TOKENS if re.search(args.only, f"moe/{name}/{m}")]
        report["triton_compile_s"] = precompile_all(wanted)
    for key, build in all_cases(configs, args.retune).items():
        if re.search(args.only, key):
            try:
                report["cases"][key] = measure(build())
            except Exception as error:  # one broken peer must not cost the other rows
                report["cases"][key] = {"failed": repr(error)[:400]}
            print(key, report["cases"][key], flush=True)
            Path(args.out).write_text(json.dumps(report, indent=1))
    print({key: value for key, value in report.items() if not isinstance(value, dict)})


if __name__ == "__main__":
    main()
