import torch
from torch import Tensor

from truewarp.ops.gemm.reference import linear
from truewarp.ops.precision import widen


def token_logprobs(logits: Tensor, tokens: Tensor, temperature: Tensor | float) -> tuple[Tensor, ...]:
    vocabulary = logits.shape[-1]
    temperature = torch.as_tensor(temperature, dtype=torch.float32, device=logits.device)
    temperature = temperature.where(temperature > 0, 1).expand(tokens.shape)
    logprobs = (widen(logits) / temperature[..., None]).log_softmax(-1)
    chosen = logprobs.gather(-1, tokens.long().clamp(0, vocabulary - 1)[..., None])[..., 0]
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs == -torch.inf, 0)).sum(-1)
    normalizers = torch.stack([widen(logits.detach().amax(-1)), -logprobs.detach().amax(-1)], -1)
    return (
        chosen.masked_fill(tokens < 0, 0).masked_fill(tokens >= vocabulary, torch.nan),
        entropy,
        normalizers,
    )


def linear_logprobs(
    hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: Tensor | float
) -> tuple[Tensor, ...]:
    return token_logprobs(linear(hidden, weight, None, fp32_out=True), tokens, temperature)
