"""Cuts vLLM's libraries down to the GPU code that the cases launch, and lifts a few of its functions, for prepare.sh.

FlashAttention-3's kept kernels are vLLM's, byte for byte. Marlin ships as sm_80 PTX, which the driver would take a
minute to assemble on an H100, so ptxas does that here. Each dropped fatbin is replaced by a small valid one, and the
libraries must then be loaded with CUDA_MODULE_LOADING=LAZY.
"""

import argparse
import ast
import re
import runpy
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

FATBIN_MAGIC = 0xBA55ED50
# The kinds of image in a fatbin.
PTX, CUBIN = 1, 2
FA3_FORWARD = rb"fwd_hdim(64|128|64_512)_bf16(_packgqa|_paged|_split)*_sm90"
FA3_KEPT = rb"_flash_(fwd_combine|prepare_scheduler|" + FA3_FORWARD + rb")_cu_"

HEAD = """\
# Lifted from vLLM 0.20.2 (Apache-2.0).
import numpy as np, torch, triton, triton.language as tl
"""
ROUTING_HEAD = """\
from triton_kernels.matmul_ogs import GatherIndx, RoutingData, ScatterIndx
from triton_kernels.tensor import BIT, Bitmatrix, SparseMatrix, make_ragged_tensor_metadata
use_legacy_triton_kernels = False
"""


def trim(library: Path, out: Path, keep: Callable[[bytes], bytes | None]) -> None:
    """Copies a library, with each fatbin replaced by what `keep` gives for it."""
    subprocess.check_call(["strip", "-o", out, library])
    data = bytearray(out.read_bytes())
    sections = subprocess.check_output(["readelf", "-SW", out], text=True)
    at, size = (int(it, 16) for it in re.findall(r"\.nv_fatbin\s+\w+\s+\w+\s+(\w+)\s+(\w+)", sections)[0])
    end, fatbins = at + size, []
    while at < end:
        magic, _, head, length = struct.unpack_from("<IHHQ", data, at)
        if magic == FATBIN_MAGIC:
            fatbins.append((at, bytes(data[at : at + head + length])))
        at += head + length if magic == FATBIN_MAGIC else 8
    filler, kept = min((fatbin for _, fatbin in fatbins), key=len), 0
    for at, fatbin in fatbins:
        new = keep(fatbin)
        if new and len(new) > len(fatbin):
            raise ValueError(f"{library.name}: a new fatbin does not fit in the place of the old one")
        kept += bool(new)
        data[at : at + len(fatbin)] = (new or filler).ljust(len(fatbin), b"\0")
    if not kept:
        raise ValueError(f"{library.name} has none of the kernels that the cases launch")
    out.write_bytes(data)
    print(f"{out.name}: kept {kept} of {len(fatbins)} fatbins")


def keep_fa3(fatbin: bytes) -> bytes | None:
    return fatbin if re.search(FA3_KEPT, fatbin) else None


def images(fatbin: bytes) -> Iterator[tuple[int, bytes]]:
    """Gives the kind and the contents of each image that an H100 can use."""
    at = 16
    while at < len(fatbin):
        kind, _, head, size, packed = struct.unpack_from("<HHIQI", fatbin, at)
        (arch,) = struct.unpack_from("<I", fatbin, at + 28)
        if (kind, arch) in ((PTX, 80), (CUBIN, 90)):
            yield kind, subprocess.check_output(["zstd", "-dc"], input=fatbin[at + head : at + head + packed])
        at += head + size


def assemble(ptx: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "m.ptx").write_bytes(ptx.rstrip(b"\0"))
        subprocess.check_call(["ptxas", "-arch=sm_90", "m.ptx", "-o", "m.cubin"], cwd=scratch)
        flags = ["--create=m.fatbin", "-64", "--compress-all", "--image3=kind=elf,sm=90,file=m.cubin"]
        subprocess.check_call(["fatbinary", *flags], cwd=scratch)
        return Path(scratch, "m.fatbin").read_bytes()


def marlin_types(vllm: Path, weights: str, scales: str) -> bytes:
    """Mangles the template's first arguments: bf16 activations, the weights, bf16 results and the scales."""
    types = runpy.run_path(str(vllm / "scalar_type.py"))["scalar_types"]
    return "".join(f"Ll{getattr(types, it).id}E" for it in ("bfloat16", weights, "bfloat16", scales)).encode()


def keep_marlin(wanted: list[bytes], fatbin: bytes) -> bytes | None:
    for kind, image in images(fatbin):
        if kind == CUBIN and b"moe_align_block_size_kernel" in image:
            return fatbin
        if kind == PTX and any(types in image for types in wanted):
            return assemble(image)
    return None


def lift(vllm: Path, file: str, *names: str) -> str:
    """Gives the source of these functions, whose own module cannot be imported without all of vLLM."""
    body = ast.parse(next(vllm.rglob(file)).read_text()).body
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    return "".join(ast.unparse(functions[name]) + "\n\n\n" for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the files from vLLM's wheel")
    parser.add_argument("out", type=Path, help="has the folders fa3, marlin and triton_kernels")
    args = parser.parse_args()
    vllm, out = args.vllm, args.out
    routing = lift(vllm, "gpt_oss_triton_kernels_moe.py", "pack_bitmatrix", "make_routing_data")
    (out / "triton_kernels/vllm_routing.py").write_text(HEAD + ROUTING_HEAD + routing)
    weights = lift(vllm, "marlin_utils_test.py", "marlin_permute_weights", "get_weight_perm")
    scales = lift(vllm, "marlin_utils.py", "get_scale_perms", "marlin_permute_scales", "marlin_permute_bias")
    (out / "marlin/vllm_marlin.py").write_text(HEAD + "GPTQ_MARLIN_TILE = 16\n" + weights + scales)
    mxfp4 = [marlin_types(vllm, "float4_e2m1f", "float8_e8m0fnu")]
    int4 = [marlin_types(vllm, weights, "bfloat16") for weights in ("uint4b8", "uint4")]
    trim(vllm / "_moe_C.abi3.so", out / "marlin/vllm_moe.so", partial(keep_marlin, mxfp4 + int4[:1]))
    trim(vllm / "_C.abi3.so", out / "marlin/vllm_dense.so", partial(keep_marlin, int4))
    trim(vllm / "vllm_flash_attn/_vllm_fa3_C.abi3.so", out / "fa3/vllm_fa3.so", keep_fa3)


if __name__ == "__main__":
    main()
