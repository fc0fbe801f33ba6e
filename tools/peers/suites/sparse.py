"""MiniMax-M3's block-sparse attention with its indexer, against our own dense attention on the same shuffled pages.

With random inputs each token chooses its blocks uniformly, which leaves neighbouring tokens the least to share.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from harness.case import Case, Contender
from harness.check import Check
from harness.settings import DEVICE, SMALL
from harness.timer import Call
from inputs.data import copies, randn

KV_HEADS, GROUP, D, BLOCK, TOP_K = 4, 16, 128, 128, 16
CHECKED_QUERIES = 32


class Inputs(NamedTuple):
    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    index_q: torch.Tensor
    index_keys: torch.Tensor


@dataclass
class Batch:
    """Sequences of one length, whose last `queries` positions are the queries."""

    count: int
    length: int
    queries: int
    page: int

    def __post_init__(self) -> None:
        self.phase = "decode" if self.queries == 1 else "prefill"
        pages = torch.randperm(self.count * self.length // self.page, device=DEVICE).int().view(self.count, -1)
        self.tables = {"pages": pages, "lengths": pages.new_full((self.count,), self.length)}
        if self.phase == "prefill":
            starts = torch.arange(self.count, device=DEVICE).int() * self.queries
            self.tables |= {"query_starts": starts, "query_counts": pages.new_full((self.count,), self.queries)}
        tokens = self.count * self.queries
        self.checked = torch.linspace(0, tokens - 1, min(tokens, CHECKED_QUERIES)).long().tolist()

    def draw(self) -> Inputs:
        tokens, slots = self.count * self.queries, self.count * self.length
        keys, values = (randn(slots, KV_HEADS, D) for _ in "kv")
        return Inputs(randn(tokens, KV_HEADS, GROUP, D), keys, values, randn(tokens, KV_HEADS, D), randn(slots, 1, D))

    def slots(self, token: int) -> torch.Tensor:
        """The slots of the positions that a token sees."""
        sequence, query = divmod(token, self.queries)
        seen = torch.arange(self.length - self.queries + query + 1, device=DEVICE)
        return self.tables["pages"][sequence, seen // self.page].long() * self.page + seen % self.page


def choose(batch: Batch, it: Inputs, token: int) -> torch.Tensor:
    """A token's blocks, as the indexer gives them."""
    products = it.index_q[token].double() @ it.index_keys[batch.slots(token), 0].double().T
    scores = torch.stack([block.amax(1) for block in products.split(BLOCK, 1)], 1)
    scores[:, -1] = torch.inf
    ids = scores.topk(min(TOP_K, scores.shape[1])).indices.sort().values
    return torch.nn.functional.pad(ids, (0, TOP_K - ids.shape[1]), value=-1)


def check(batch: Batch, it: Inputs, blocks: torch.Tensor | None) -> Check:
    """Checks attention over the `blocks` of the checked tokens, or over all."""
    results = []
    for row, token in enumerate(batch.checked):
        slots = batch.slots(token)
        logits = torch.einsum("hgd,khd->hgk", it.q[token].float(), it.keys[slots].float()) * D**-0.5
        if blocks is not None:
            is_chosen = (blocks[row, :, :, None] == torch.arange(len(slots), device=DEVICE) // BLOCK).any(1)
            logits = logits.masked_fill(~is_chosen[:, None], -torch.inf)
        results.append(torch.einsum("hgk,khd->hgd", logits.softmax(-1), it.values[slots].float()))
    reference = torch.stack(results)
    # Late queries average many values and so give small results. Each is scaled to count alike.
    size = reference.square().mean((1, 2, 3), keepdim=True).sqrt()
    return Check(reference / size, pick=lambda out: out[batch.checked].float() / size)


def run(batch: Batch, kind: str, output: str, **settings: Any) -> Callable[..., torch.Tensor]:
    """A function from an op's tensors, by name and without the batch's tables, to its output."""
    from tilewright import _native  # The package has no public sparse attention.
    from tilewright._op import Op

    given = {"index": ["q", "keys"], "sparse": ["q", "keys", "values", "blocks"], "attention": ["q", "keys", "values"]}
    names = [*given[kind], *batch.tables, output]
    op_name, per_token = f"{kind}_{batch.phase}", ("q", "blocks", "out")
    op = Op(_native.Op.library(op_name, [(it, it == output, ["tokens"] if it in per_token else []) for it in names]))
    settings |= {"page": batch.page, "context": batch.length}
    return lambda *tensors: op.run((*tensors, *batch.tables.values(), None), dict(settings))[0]


def indexer(batch: Batch) -> Call:
    index = run(batch, "index", "blocks", top_k=TOP_K)
    return lambda it: index(it.index_q, it.index_keys)


def ours(batch: Batch) -> Call:
    index, attend = indexer(batch), run(batch, "sparse", "out")
    return lambda it: attend(it.q, it.keys, it.values, index(it))


def attention_alone(batch: Batch, sets: list[Inputs], **settings: Any) -> Call:
    attend, blocks = run(batch, "sparse", "out", **settings), {id(it): indexer(batch)(it) for it in sets}
    return lambda it: attend(it.q, it.keys, it.values, blocks[id(it)])


def dense(batch: Batch, first: Inputs) -> tuple[Call, Check]:
    attend = run(batch, "attention", "out")
    return lambda it: attend(it.q, it.keys, it.values), check(batch, first, None)


def case(phase: str, count: int, length: int, page: int) -> Case:
    count, length = (min(count, 2), 2560) if SMALL else (count, length)
    batch = Batch(count, length, 1 if phase == "decode" else 96 if SMALL else length, page)
    seen = [length - query for query in range(batch.queries)]
    attended = sum(min(keys, (TOP_K - 1) * BLOCK + (keys - 1) % BLOCK + 1) for keys in seen)
    flops = 2 * count * KV_HEADS * D * (sum(seen) + 2 * GROUP * attended)
    # The index keys, the keys and values of the chosen blocks, the queries of both kinds, and the output.
    rows = length + KV_HEADS * (2 * min(attended, length) + (2 * GROUP + 1) * batch.queries)
    nbytes = 2 * count * D * rows
    sets = [batch.draw() for _ in range(copies(nbytes, least=1))]

    blocks = torch.stack([choose(batch, sets[0], token) for token in batch.checked])
    no_blocks = blocks.new_tensor(-1)
    same_blocks = Check(blocks.double(), limit=1e-9, pick=lambda out: out[batch.checked], start=no_blocks)
    contenders: dict[str, Contender] = {
        "tilewright": partial(ours, batch),
        "dense": partial(dense, batch, sets[0]),
        "indexer_alone": lambda: (indexer(batch), same_blocks),
        "attention_alone": partial(attention_alone, batch, sets),
    }
    if phase == "prefill":
        contenders["by_token_alone"] = partial(attention_alone, batch, sets, order="token")
    return Case(sets, check(batch, sets[0], blocks), contenders, flops, nbytes)
