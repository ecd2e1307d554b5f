"""Teach a model with GRPO to answer a sum with the number and nothing else.

python examples/grpo.py --steps 20

Each line shows a step's mean reward, and the share of its log-probs that differ between rollout and loss.
"""

import argparse
import random
import re
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig

from truewarp.training import GRPOTrainer

QUESTIONS = ("What is {} + {}?", "Add {} and {}.", "I have {} apples and buy {} more. How many do I have?")
MAX_TOKENS = 16


def sums(count: int) -> Dataset:
    generator, rows = random.Random(0), []
    for _ in range(count):
        a, b = generator.randint(1, 9), generator.randint(1, 9)
        question = generator.choice(QUESTIONS).format(a, b)
        rows.append({"prompt": [{"role": "user", "content": question}], "answer": str(a + b)})
    return Dataset.from_list(rows)


def correct_and_brief(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half of the reward is for the reply's last number being right, and half for its share of digits."""
    rewards = []
    for (message,), expected in zip(completions, answer, strict=True):
        reply = message["content"].strip()
        correct = re.findall(r"\d+", reply)[-1:] == [expected]
        digits = sum(map(str.isdigit, reply)) / max(len(reply), 1)
        rewards.append((correct + digits) / 2)
    return rewards


class Report(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        print("step  reward  mismatch  tokens  gradient norm")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            print(
                f"{state.global_step:4}  {logs['reward']:6.3f}  {logs['rollout/mismatch']:8g}  "
                f"{logs['completions/mean_length']:6.1f}  {logs['grad_norm']:13.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20, help="optimiser steps")
    parser.add_argument("--prompts", type=int, default=4, help="prompts in a step")
    parser.add_argument("--samples", type=int, default=4, help="completions of each prompt")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            use_cpu=not torch.cuda.is_available(),
            max_steps=arguments.steps,
            num_generations=arguments.samples,
            per_device_train_batch_size=arguments.samples * arguments.prompts,
            max_completion_length=MAX_TOKENS,
            temperature=0.7,
            learning_rate=2e-5,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            arguments.model, correct_and_brief, config, train_dataset=sums(1024), callbacks=[Report()]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
