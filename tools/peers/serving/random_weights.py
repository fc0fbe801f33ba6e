"""Random weights for a model that vLLM or SGLang has built from a config alone."""

import torch


def spread_weights(model: torch.nn.Module) -> None:
    """Draws random weights under which tokens spread over the experts.

    The engines' own dummy weights give every tensor one seed and let a router's bias outweigh its input.
    Here the token's embedding dominates the residual stream, so routing is random by token.
    """
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        weight = parameter.data
        if weight.dtype == torch.uint8:  # These are MXFP4's exponents, or its pairs of values.
            weight.fill_(116) if "scale" in name else weight.random_(0, 256)
        elif "norm" in name:
            weight.fill_(1)
        elif "bias" in name or "sinks" in name:
            weight.zero_()
        elif "embed" in name:
            weight.normal_(0, 1)
        elif any(part in name for part in ("o_proj", "down_proj", "w2_")):
            weight.normal_(0, 2e-4)
        else:
            weight.normal_(0, 0.02)
