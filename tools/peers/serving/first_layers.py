"""Writes a config with only a model's first layers, so that its real widths can be timed on one GPU."""

import argparse
import json
from pathlib import Path
from typing import Any


def shortened(value: Any, whole: int, count: int) -> Any:
    """Every list with an entry for each layer is cut too."""
    if isinstance(value, dict):
        return {key: count if key == "num_hidden_layers" else shortened(it, whole, count) for key, it in value.items()}
    return value[:count] if isinstance(value, list) and len(value) == whole else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with config.json")
    parser.add_argument("count", type=int, help="the layers to keep")
    parser.add_argument("out", type=Path, help="the folder to write")
    options = parser.parse_args()
    config = json.loads((options.model / "config.json").read_text())
    whole = config.get("text_config", config)["num_hidden_layers"]
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "config.json").write_text(json.dumps(shortened(config, whole, options.count)))


if __name__ == "__main__":
    main()
