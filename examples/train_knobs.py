"""Trains a small language model with GRPO to choose a GEMM's knob, scored from recorded measurements.

    pip install trl
    python examples/train_knobs.py data/h200/measurements.json.xz

It needs no GPU. It prints the mean reward on shapes that it never trains on, as CSV.
"""

import argparse
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from tilehound.grpo import KnobReward, Recorded


def prompt_of(problem: str, knob: str) -> str:
    m, n, k = problem.split("x")
    return f"M={m} N={n} K={k} {knob}="


@dataclass
class Examiner(TrainerCallback):  # type: ignore[misc]
    """Samples one completion for each unseen shape, as training does."""

    model: Any
    tokenizer: Any
    reward: KnobReward
    problems: list[str]
    digits: int
    every: int

    def examine(self, step: int) -> None:
        prompts = [prompt_of(problem, self.reward.names[0]) for problem in self.problems]
        given = self.tokenizer(prompts, return_tensors="pt", padding=True).to(self.model.device)
        tokens = self.model.generate(**given, max_new_tokens=self.digits, do_sample=True, top_k=0)
        texts = self.tokenizer.batch_decode(tokens[:, given.input_ids.shape[1] :], skip_special_tokens=True)
        mean = fmean(self.reward(prompts, texts, self.problems))
        [(commonest, count)] = Counter(texts).most_common(1)
        print(f"{step},{mean:.3f},{commonest!r},{count / len(texts):.2f}", flush=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
        if state.global_step % self.every == 0:
            self.examine(state.global_step)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurements", help="what `tilehound db list --measurements --json` printed")
    parser.add_argument("--knob", default="consumers")
    parser.add_argument("--mode", default="offline")
    parser.add_argument("--layout", default="tn")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=8, help="how many of the last layers to train")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--unseen", type=int, default=64, help="shapes to hold out")
    parser.add_argument("--out", help="a folder for the trained model")
    options = parser.parse_args()

    set_seed(0)
    recorded = Recorded(options.measurements, mode=options.mode, layout=options.layout, dtype="f16")
    problems = random.sample(sorted(recorded.times), len(recorded.times))
    unseen, seen = problems[: options.unseen], problems[options.unseen :]
    reward = KnobReward(recorded, [options.knob])

    values = {str(knobs.get(options.knob, "")) for each in unseen for knobs, _ in recorded.times[each]}
    fixed, value = max((fmean(reward(None, [value] * len(unseen), unseen)), value) for value in values)
    print(f"# {len(seen)} shapes to train on. On the {len(unseen)} unseen, always {value} earns {fixed:.3f}.")
    digits = max(map(len, values))  # Each is a token.

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    model.model.layers[-options.layers :].requires_grad_(True)
    examiner = Examiner(model, tokenizer, reward, unseen, digits, every=max(1, options.steps // 8))
    print("step,mean_reward,commonest_answer,its_share")
    examiner.examine(0)

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=options.steps,
            learning_rate=1e-4,
            # With these two, the model does not settle on one answer before it has learnt to read a shape.
            entropy_coef=0.03,
            scale_rewards="none",
            per_device_train_batch_size=32,
            num_generations=4,
            max_completion_length=digits,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        data = Dataset.from_list(
            [{"prompt": prompt_of(each, options.knob), "problem": each} for each in seen]
        )
        trainer = GRPOTrainer(
            model, reward, config, train_dataset=data, processing_class=tokenizer, callbacks=[examiner]
        )
        trainer.train()
    if options.out:
        trainer.save_model(options.out)


if __name__ == "__main__":
    main()
