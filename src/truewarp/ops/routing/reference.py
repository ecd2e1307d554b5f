from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.precision import widen

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}


def _best(values: Tensor, count: int) -> Tensor:
    # Unlike topk, a stable sort says where ties go. One kind of NaN, because a GPU sorts by sign first.
    values = values.masked_fill(values.isnan(), torch.nan)
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _choose(
    logits: Tensor, top_k: int, score: str, bias: Tensor | None, groups: int, top_groups: int
) -> Tensor:
    if bias is None and groups == 1:
        # Every score rises with its logit, and logits still differ where scores have saturated.
        return _best(logits, top_k)
    merits = SCORES[score](widen(logits)) + (0 if bias is None else bias)
    size = merits.shape[-1] // groups
    of_groups = merits.unflatten(-1, (groups, size)).topk(min(2, size)).values.sum(-1)
    kept = _best(of_groups, top_groups).sort().values
    candidates = (kept[..., None] * size + torch.arange(size, device=kept.device)).flatten(-2)
    return candidates.gather(-1, _best(merits.gather(-1, candidates), top_k))


def weigh(logits: Tensor, chosen: Tensor, score: str, renormalize: bool, scale: float) -> Tensor:
    if score == "softmax":
        scores = widen(logits).softmax(-1).gather(-1, chosen)
    else:
        # An expert that was not chosen may have a score of 0, where a square root has no derivative.
        scores = SCORES[score](widen(logits).gather(-1, chosen))
    if renormalize:
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    return scores * scale


def _replica(logits: Tensor, copies: Tensor) -> Tensor:
    """Pick among each row of `copies` by a multiplicative hash of the fp32 bits of its logit."""
    bits = logits.float().masked_fill(logits.isnan(), 0).view(torch.int32).long()
    hashed = bits * 0x9E3779B1 & 0xFFFFFFFF
    available = (copies >= 0).cumprod(-1).sum(-1)
    return copies.gather(-1, (hashed * available >> 32)[..., None])[..., 0].clamp(min=-1)


def route(
    logits: Tensor,
    top_k: int,
    score: str,
    renormalize: bool,
    scale: float,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    replicas: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    chosen = _choose(logits.detach(), top_k, score, bias, groups, top_groups)
    experts = chosen if replicas is None else _replica(logits.detach().gather(-1, chosen), replicas[chosen])
    return weigh(logits, chosen, score, renormalize, scale), experts.int(), chosen.int()


def count_experts(experts: Tensor, counts: Tensor) -> None:
    if len(counts):
        ids = experts.flatten().long()
        known = (ids >= 0) & (ids < len(counts))
        counts.index_add_(0, ids * known, known.long())


def permute(x: Tensor, experts: Tensor, expert_count: int) -> tuple[Tensor, Tensor, Tensor]:
    kept = (experts >= 0) & (experts < expert_count)
    ids, order = experts.long().masked_fill(~kept, expert_count).flatten().sort(stable=True)
    rows = x[order // max(experts.shape[1], 1)].masked_fill(ids[:, None] == expert_count, 0)
    offsets = torch.searchsorted(ids, torch.arange(expert_count + 1, device=x.device))
    return rows, offsets.int(), order.argsort().view(experts.shape).masked_fill(~kept, -1).int()


def combine(rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    kept = (places >= 0) & (places < len(rows))
    with_zeros = functional.pad(rows, (0, 0, 0, 1))
    terms = widen(with_zeros[places.masked_fill(~kept, len(rows))]) * weights.masked_fill(~kept, 0)[..., None]
    return (terms.sum(-2) if shared is None else terms.sum(-2) + shared).to(rows.dtype)
