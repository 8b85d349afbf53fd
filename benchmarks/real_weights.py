#!/usr/bin/env python3
"""A real decoder's perplexity and a real encoder's predictions: in fp32, in stock bf16, and on tilehound.

tilehound's side has `optimize` and the backend. The text is Python's language reference. It passes if its
logits are at most twice as far from fp32's as stock's are. It needs transformers.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import tilehound

TEXT = "\n\n".join(topics.values())


def check(model: Any, inputs: dict[str, Any], describe: Callable[[Tensor], str]) -> bool:
    stock = copy.deepcopy(model).bfloat16()
    own = torch.compile(tilehound.optimize(copy.deepcopy(stock)), backend="tilehound", mode="reduce-overhead")
    calls = tilehound.stats()["own"]
    exact, *others = (each(**inputs).logits.float() for each in (model, stock, own))
    calls = tilehound.stats()["own"] - calls
    errors = [float(torch.dist(each, exact) / exact.norm()) for each in others]
    print(f"{model.name_or_path}: tilehound ran {calls} calls\n  fp32: {describe(exact)}")
    for name, logits, error in zip(("stock", "tilehound"), others, errors, strict=True):
        agreement = float((logits.argmax(-1) == exact.argmax(-1)).float().mean())
        print(f"  {name}: {describe(logits)}; {agreement:.2%} of fp32's predictions; error {error:.2e}")
    return errors[1] <= 2 * errors[0] and (calls > 0 or model.device.type == "cpu")


def decoder(name: str, batch: int, device: str) -> bool:
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT, verbose=False)
    ids = torch.tensor(tokens[: batch * 1024], device=device).view(batch, -1)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def perplexity(logits: Tensor) -> str:
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        return f"perplexity {loss.exp():.4f}"

    return check(model.to(device), {"input_ids": ids, "use_cache": False}, perplexity)


def encoder(name: str, batch: int, device: str) -> bool:
    passages = [each for each in TEXT.split("\n\n") if len(each) > 200][:batch]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(passages, padding=True, truncation=True, return_tensors="pt").to(device)
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    return check(model.to(device), dict(inputs), lambda x: f"labels {x.argmax(-1).bincount().tolist()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoder", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries out this script"
    )
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    print(f"{torch.cuda.get_device_name() if is_gpu else 'NO GPU'}, PyTorch {torch.__version__}")
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        passed = [
            decoder(options.decoder, 8 if is_gpu else 1, options.device),
            encoder(options.encoder, 256 if is_gpu else 4, options.device),
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
