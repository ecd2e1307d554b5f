"""The tokens that a step draws. They go to the host, and to the next step without passing through it."""

import numpy as np
import torch
from torch import Tensor

from truewarp import ops
from truewarp.rollout.request import Sample
from truewarp.rollout.staging import Staging


class Step:
    """A step that has been launched. Row r of its results belongs to `samples[r]`."""

    def __init__(
        self, samples: list[Sample], tokens: np.ndarray, logprobs: np.ndarray, done: torch.cuda.Event | None
    ) -> None:
        self.samples, self._tokens, self._logprobs, self._done = samples, tokens, logprobs, done
        self.drawing_rows: list[int] = []  # Those whose token is wanted.

    def wait(self) -> None:
        if self._done is not None:
            self._done.synchronize()

    def results(self) -> tuple[list[int], list[float]]:
        """Wait, and return each row's next token, or -1, and that token's log-prob."""
        self.wait()
        rows = len(self.samples)
        return self._tokens[:rows].tolist(), self._logprobs[:rows].tolist()


class Draws:
    """Holds the latest step's `tokens` and `logprobs` on the device.

    The next step is planned before the host has seen them. In its input, the id `vocab_size + r` therefore
    stands in for whatever row r drew. One table resolves both kinds of id:

        | 0, 1, ..., vocab_size - 1 | tokens | logprobs |
                                    |<-- to the host -->|
    """

    def __init__(self, vocab_size: int, max_rows: int, device: torch.device) -> None:
        self.first_stand_in, self._max_rows = vocab_size, max_rows
        table = torch.arange(vocab_size + 2 * max_rows, dtype=torch.int64, device=device)
        self._staging = Staging(table[vocab_size:])
        self.tokens = table[vocab_size:][:max_rows]
        self.logprobs = table[vocab_size + max_rows :].view(torch.float32)
        self._table_bits = table[:, None].view(torch.float32)

    def resolve(self, ids: Tensor) -> Tensor:
        """Return `ids` with the drawn tokens in place of their stand-ins."""
        # `embedding` only copies bits. Unlike torch's gather, it lets the next kernel start early.
        return ops.embedding(ids, self._table_bits).view(torch.int64)[:, 0]

    def download(self, samples: list[Sample]) -> Step:
        """Queue the copy to the host, behind the step that was just launched for `samples`."""
        arriving, done = self._staging.download(), None
        if self.tokens.is_cuda:
            done = torch.cuda.Event()
            done.record()
        return Step(samples, arriving[: self._max_rows], arriving[self._max_rows :].view(np.float32), done)
