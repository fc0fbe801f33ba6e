"""What the name of a contender says about it. Any that is neither ours nor a part is a peer."""

OURS, TUNED = "tilewright", "tilewright_tuned"


def is_part(name: str) -> bool:
    """A part does less than the whole op. It is timed for orientation, and is never the best peer."""
    return name.endswith("_alone")


def is_peer(name: str) -> bool:
    return name not in (OURS, TUNED) and not is_part(name)


def family(name: str) -> str:
    """Names such as `triton[128,8]` are configs of one peer, of which only the fastest plays the rounds."""
    return name.partition("[")[0]
