#!/usr/bin/env python3
"""Fine-tunes a small real model with transformers' Trainer: in fp32, in stock bf16, and in bf16 on tilehound.

The three runs have one seed and the same packed sequences, and use gradient checkpointing. tilehound's has
`optimize` and `linear_cross_entropy`. It passes if its losses and its weights are each at most twice as far
from fp32's as stock's are. It needs transformers, accelerate and peft.
"""

import argparse
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import tilehound

LEARNING_RATES = {"full": 2e-5, "lora": 2e-4}


class Run(NamedTuple):
    losses: Tensor  # Of each step.
    change: Tensor  # Of all the trained weights.


class ChunkedTrainer(transformers.Trainer):  # type: ignore[misc]
    """It never holds all the logits."""

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        labels = inputs.pop("labels")[:, 1:]
        with self.accelerator.autocast():
            hidden = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
            return tilehound.linear_cross_entropy(
                hidden[:, :-1], model.get_output_embeddings().weight, labels
            )


def examples(options: argparse.Namespace) -> list[dict[str, list[int]]]:
    """A few paragraphs each."""
    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    pieces = re.findall(r".{400,}?\n\n", text, re.DOTALL)
    if len(pieces) < options.sequences:
        raise SystemExit(
            f"the text has {len(pieces)} passages between blank lines; a step needs {options.sequences}"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    return [{"input_ids": ids} for ids in tokenizer(pieces, truncation=True, max_length=512)["input_ids"]]


def load(method: str, options: argparse.Namespace) -> Any:
    transformers.set_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False  # With a cache, packed sequences would see one another.
    if method == "full":
        return model
    peft = import_module("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def trained_weights(model: Any) -> Tensor:
    return torch.cat([each.detach().flatten().cpu() for each in model.parameters() if each.requires_grad])


def train(method: str, side: str, data: Any, options: argparse.Namespace) -> Run:
    model = load(method, options)
    before = trained_weights(model)
    if side == "tilehound":
        tilehound.optimize(model.to(options.device))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.sequences,
            learning_rate=LEARNING_RATES[method],
            bf16=side != "fp32",
            gradient_checkpointing=True,
            use_cpu=options.device == "cpu",
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        if arguments.n_gpu > 1:
            raise SystemExit("Trainer would use several GPUs; choose one with CUDA_VISIBLE_DEVICES")
        kind = ChunkedTrainer if side == "tilehound" else transformers.Trainer
        trainer = kind(model, arguments, transformers.DataCollatorWithFlattening(), data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return Run(torch.tensor(losses), trained_weights(model) - before)


def check(method: str, data: Any, options: argparse.Namespace) -> bool:
    before = tilehound.stats()
    exact, *runs = (train(method, side, data, options) for side in ("fp32", "stock", "tilehound"))
    own, fallbacks = (tilehound.stats()[name] - before[name] for name in ("own", "fallback"))
    print(f"{method}: fp32's loss went from {exact.losses[0]:.3f} to {exact.losses[-1]:.3f}")
    print(f"  tilehound ran {own} calls, and left {fallbacks} to PyTorch")
    passed = own > 0 or options.device == "cpu"
    for name, truth, *found in zip(("losses", "weights' change"), exact, *runs, strict=True):
        stock, ours = (
            float(torch.dist(each.double(), truth.double()) / truth.double().norm()) for each in found
        )
        print(f"  {name} against fp32: stock {stock:.2e}, tilehound {ours:.2e}")
        passed &= ours <= 2 * stock
    print("  passed" if passed else "  FAILED", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="to train on; by default Python's language reference")
    parser.add_argument("--methods", nargs="+", choices=LEARNING_RATES, default=list(LEARNING_RATES))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--sequences", type=int, default=8, help="packed into each step")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries out this script"
    )
    options = parser.parse_args()
    if options.steps < 1 or options.sequences < 1:
        parser.error("--steps and --sequences must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    gpu = torch.cuda.get_device_name() if options.device == "cuda" else "NO GPU"
    print(
        f"{gpu}, PyTorch {torch.__version__}, transformers {transformers.__version__}; {options.steps} steps"
    )
    transformers.logging.disable_progress_bar()
    data = examples(options)
    passed = [check(method, data, options) for method in options.methods]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
