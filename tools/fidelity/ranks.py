"""Compares `tilewright generate --tp N` with one rank, on a real model: greedy tokens may part only at a near-tie."""

from real_model import NEAR_TIE, PROMPTS
from runner import arguments, generate, verdict


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 4])
    options = parser.parse_args()

    gaps: dict[int, list[float]] = {tp: [] for tp in options.tp}
    for text, raw in PROMPTS:
        flags = ["--prompt", text, "--max-tokens", str(options.max_tokens), *(["--raw"] if raw else [])]
        whole = generate(options, options.model, options.device, flags)
        print(repr(text[:48]))
        for tp in options.tp:
            split = generate(options, options.model, options.device, [*flags, "--tp", str(tp)])
            pairs = list(zip(whole.report["token_ids"], split.report["token_ids"], strict=False))
            shared = next((step for step, (one, many) in enumerate(pairs) if one != many), len(pairs))
            # From the next step on, the two continue different texts.
            error = (whole.logits[: shared + 1] - split.logits[: shared + 1]).square().mean().sqrt()
            said = f"  --tp {tp}: the first {shared} of {len(pairs)} tokens are the same; logits are off by {error:.3f}"
            for one, many in pairs[shared:][:1]:
                gaps[tp].append(float(whole.logits[shared, one] - whole.logits[shared, many]))
                said += f"; one rank puts the next {gaps[tp][-1]:.3f} behind its best"
            print(said, flush=True)

    verdict(
        {
            f"--tp {tp} gives the same text for {len(PROMPTS) - len(own)} of {len(PROMPTS)} prompts, and the others "
            f"part within {max(own, default=0):.3f} (a near-tie is {NEAR_TIE})": max(own, default=0) <= NEAR_TIE
            for tp, own in gaps.items()
        }
    )


if __name__ == "__main__":
    main()
