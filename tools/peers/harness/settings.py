"""What the command tells the processes that it starts. It goes by the environment, so that imports can depend on it."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
DEVICE = os.environ.get("PEERS_DEVICE", "cuda")
PACKAGES = Path(os.environ.get("PEERS_PACKAGES", CHECKOUT / ".peers"))
# On the CPU the cases shrink, and Triton is interpreted. That tries the scripts, and its times mean nothing.
SMALL = DEVICE == "cpu"


def environment(device: str, packages: Path) -> dict[str, str]:
    return {
        **os.environ,
        "PEERS_DEVICE": device,
        "PEERS_PACKAGES": str(packages.absolute()),
        # trim.py has dropped the kernels that are never launched, so the driver must not look for them.
        "CUDA_MODULE_LOADING": "LAZY",
        # The workers already fill the cores, and a pool of compilers would outlive the build.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Inductor chooses its configs while other workers use the card, so one unlucky choice must not be kept.
        "TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0",
        **({"TRITON_INTERPRET": "1"} if device == "cpu" else {}),
    }
