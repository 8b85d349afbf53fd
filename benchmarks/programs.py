#!/usr/bin/env python3
"""Whole programs under torch.compile with cuDNN attention, against tilehound's `optimize` and backend.

The weights are random, in bf16, and nothing is tuned. Each side of each program is a process with empty
caches. Those of several programs compile side by side, and then take turns on the GPU. The default needs
about 120 GB of GPU memory, and `--jobs 1` 60 GB. It needs transformers, diffusers and timm.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rows import report
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilehound

SIDES = ("stock", "tilehound")
ATTENTIONS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
TIMM = """beit_base_patch16_224 cait_xxs24_224 convnext_tiny deit_small_patch16_224 efficientnet_b0
    eva02_small_patch14_224 gmlp_s16_224 mixer_b16_224 mobilenetv3_large_100 poolformer_s12 pvt_v2_b2
    regnety_032 resmlp_12_224 resnet50 swin_tiny_patch4_window7_224 vit_base_patch16_siglip_224"""
TRANSFORMERS = """albert bart biogpt distilbert electra gpt2 gpt_bigcode modernbert mpnet opt roberta
    roformer t5 xglm"""


class Program(NamedTuple):
    model: Any
    inputs: dict[str, Any]
    needs_no_mask: bool = False  # transformers would spell one out under a compiler, which slows stock.
    mode: str = "default"  # "reduce-overhead" where a step is short enough for CUDA graphs to help.


def depth(layers: int | None, whole: int) -> int:
    return min(layers or whole, whole)


def wan(layers: int | None) -> Program:
    """Wan 2.1 1.3B, on 81 frames of 480 x 832: 32,760 tokens."""
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=depth(layers, 30))
    inputs = {
        "hidden_states": torch.randn(1, 16, 21, 60, 104),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
    }
    return Program(model, inputs)


def flux(layers: int | None) -> Program:
    """FLUX.1 [dev], on 1024 x 1024 pixels. It keeps two single blocks for each double one."""
    from diffusers import FluxTransformer2DModel

    doubles = depth(layers, 19)
    model = FluxTransformer2DModel(num_layers=doubles, num_single_layers=2 * doubles, guidance_embeds=True)
    inputs = {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(64.0)] * 2),
        "txt_ids": torch.zeros(512, 3),
    }
    return Program(model, inputs)


def llama(layers: int | None) -> Program:
    """Llama 3.1 8B, a prefill of 8,192 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = LlamaConfig(**sizes, num_hidden_layers=depth(layers, 32), max_position_embeddings=131072)
    inputs = {"input_ids": torch.randint(config.vocab_size, (1, 8192)), "logits_to_keep": 1}
    return Program(LlamaForCausalLM(config), inputs, needs_no_mask=True)


def vit(layers: int | None) -> Program:
    """ViT-B/16 at batch 128."""
    from transformers import ViTConfig, ViTModel

    model = ViTModel(ViTConfig(num_hidden_layers=depth(layers, 12)))
    return Program(model, {"pixel_values": torch.randn(128, 3, 224, 224)}, True, "reduce-overhead")


def bert(layers: int | None) -> Program:
    """BERT-base at 64 x 512. The sequences have from 256 to 512 tokens."""
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=depth(layers, 12))
    kept = torch.arange(512) < torch.randint(256, 513, (64, 1))
    inputs = {"input_ids": torch.randint(config.vocab_size, (64, 512)), "attention_mask": kept.long()}
    return Program(BertModel(config), inputs)


def whisper(layers: int | None) -> Program:
    """Whisper large-v3's encoder at batch 16."""
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "num_mel_bins": 128}
    model = WhisperEncoder(WhisperConfig(**sizes, encoder_layers=depth(layers, 32)))
    return Program(model, {"input_features": torch.randn(16, 128, 3000)}, needs_no_mask=True)


def of_timm(name: str, layers: int | None) -> Program:
    """At batch 64. Its layers are never cut."""
    import timm

    model = timm.create_model(name, num_classes=0)  # Some heads begin as zeros, which would hide any error.
    return Program(model, {"x": torch.randn(64, *model.default_cfg["input_size"])}, mode="reduce-overhead")


def of_transformers(name: str, layers: int | None) -> Program:
    """With its default config, at 8 x 384."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(name)
    if config.is_encoder_decoder:
        config.use_cache = False  # Making their cache breaks the graph.
    if layers is not None and name != "modernbert":  # That one lists its layers' kinds.
        config.num_hidden_layers = depth(layers, config.num_hidden_layers)
    names = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    inputs = {each: torch.randint(5, 1000, (8, 384)) for each in names}
    return Program(AutoModel.from_config(config), inputs, mode="reduce-overhead")


TABLE = {build.__name__: build for build in (wan, flux, llama, vit, bert, whisper)}


def seeded(seed: int) -> list[str]:
    draw = random.Random(seed)
    pools = {"timm": TIMM, "transformers": TRANSFORMERS}
    return [f"{library}/{name}" for library, pool in pools.items() for name in draw.sample(pool.split(), 5)]


def builder(name: str) -> Callable[[int | None], Program]:
    library, _, model = name.partition("/")
    return TABLE.get(name) or partial({"timm": of_timm, "transformers": of_transformers}[library], model)


def cast(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return {
        name: each.to(dtype) if isinstance(each, Tensor) and each.is_floating_point() else each
        for name, each in inputs.items()
    }


def build(name: str, side: str, arguments: argparse.Namespace) -> Program:
    torch.manual_seed(0)
    # A truncated normal that is drawn in bf16 has outliers. The largest models use none, and need the room.
    is_large = name in ("wan", "flux", "llama")
    torch.set_default_dtype(torch.bfloat16 if is_large else torch.float32)
    with torch.device(arguments.device):
        program = builder(name)(arguments.layers)
    torch.set_default_dtype(torch.float32)
    program.inputs.update(cast(program.inputs, torch.bfloat16))
    program.model.eval()
    if not is_large:
        program.model.bfloat16()
    if side == "tilehound" and not arguments.backend_only:
        tilehound.optimize(program.model)
    elif program.needs_no_mask:
        from transformers import AttentionInterface

        # Under a name that has no mask function, attention gets no mask.
        AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
        program.model.set_attn_implementation("unmasked")
    return program


def first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class Contestant:
    """One side of one program."""

    def __init__(self, name: str, side: str, arguments: argparse.Namespace) -> None:
        self.program = build(name, side, arguments)
        self.device = torch.get_device_module(arguments.device)
        backend = "inductor" if side == "stock" else "tilehound"
        self.compiled: Any = torch.compile(
            self.program.model, backend=backend, mode=arguments.mode or self.program.mode
        )

    def step(self) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return first_tensor(self.compiled(**self.program.inputs))

    def seconds(self, steps: int) -> float:
        self.device.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        self.device.synchronize()
        return (time.perf_counter() - start) / steps

    def warm_seconds(self, steps: int) -> float:
        self.step()  # Untimed, because the GPU may have to change over from another process.
        return self.seconds(steps)

    def result(self) -> Any:
        return self.step().float().cpu().numpy()

    def exact_result(self) -> Any:
        """It leaves the model in fp32."""
        inputs = cast(self.program.inputs, torch.float32)
        torch.backends.cudnn.allow_tf32 = False
        torch.cuda.empty_cache()
        return first_tensor(self.program.model.float()(**inputs)).cpu().numpy()

    def coverage(self) -> str:
        fallbacks = {
            name: count for name, count in tilehound.stats().items() if count and "fallback_" in name
        }
        return f"{tilehound.coverage()}" + (f"\nleft at run time: {fallbacks}" if fallbacks else "")

    def top_kernels(self, count: int) -> str:
        with torch.profiler.profile() as profile:
            self.seconds(1)
        times: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for event in profile.events():
            if event.device_type.name == "CUDA" and not event.is_user_annotation:
                times[event.name] += event.device_time
                calls[event.name] += 1
        lines = [f"{us:10.0f} us {calls[name]:5} x {name[:100]}" for name, us in times.most_common(count)]
        return "\n".join([f"{times.total():10.0f} us {calls.total():5} x all kernels", *lines])


def serve(connection: Any, name: str, side: str, arguments: argparse.Namespace, caches: Path) -> None:
    """The other end of a Remote. Its first reply is the time of the first call."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ[variable] = str(caches / variable)
    try:
        with torch.no_grad(), sdpa_kernel(ATTENTIONS, set_priority=True), suppress(EOFError):
            contestant = Contestant(name, side, arguments)
            first = contestant.seconds(1)
            contestant.seconds(2)  # CUDA graphs are captured by now.
            connection.send(first)
            while True:
                method, *inputs = connection.recv()
                connection.send(getattr(contestant, method)(*inputs))
    except Exception:
        connection.send(RuntimeError(f"{name}, {side}: {traceback.format_exc(-8)}"))


class Remote:
    """A Contestant in another process, which is idle but for the calls that it gets."""

    def __init__(self, name: str, side: str, arguments: argparse.Namespace, caches: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(
            target=serve, args=(theirs, name, side, arguments, caches / name / side)
        )
        self.process.start()
        theirs.close()

    def reply(self) -> Any:
        if isinstance(answer := self.connection.recv(), Exception):
            raise answer
        return answer

    def call(self, *request: object) -> Any:
        self.connection.send(request)
        return self.reply()

    def close(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.join()


def indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def compare(name: str, sides: list[Remote], arguments: argparse.Namespace) -> bool:
    """Prints medians over rounds that alternate the order. Returns whether the error is within its bound."""
    first = [side.reply() for side in sides]
    steps = max(1, round(0.1 / sides[0].call("warm_seconds", 1)))
    times: list[list[float]] = [[], []]
    for turn in range(arguments.rounds):
        for place in (turn % 2, 1 - turn % 2):
            times[place].append(sides[place].call("warm_seconds", steps))
    low, speedup, high = statistics.quantiles([x / y for x, y in zip(*times, strict=True)])
    results = [torch.from_numpy(side.call("result")) for side in sides]
    details = [sides[1].call("coverage")]
    for label, side in zip(SIDES, sides, strict=True) if arguments.kernels else ():
        details += [f"{label}:", side.call("top_kernels", arguments.kernels)]
    sides[1].close()  # The fp32 weights need its memory.
    exact = torch.from_numpy(sides[0].call("exact_result"))
    errors = [float((each - exact).norm() / exact.norm()) for each in results]
    is_right = errors[1] <= 2 * errors[0]
    if is_right:
        peer_ms, own_ms = ([1e3 * each for each in side] for side in times)
        report(name, own_ms, {"Inductor with cuDNN attention": peer_ms}, "ms")
    stock, own = (1e3 * statistics.median(each) for each in times)
    print(
        f"{name:<38}{stock:>9.2f}{own:>9.2f}{speedup:>9.3f}  {low:.3f} to {high:.3f}"
        f"{errors[0]:>10.2e}{errors[1]:>10.2e}{first[0]:>7.0f}{first[1]:>6.0f}"
        + ("  tie" if low <= 1 <= high else "")
        + ("" if is_right else "  WRONG"),
        indented("\n".join(details)),
        sep="\n",
        flush=True,
    )
    return is_right


def run_together(names: list[str], arguments: argparse.Namespace) -> bool:
    threads = max(1, (os.cpu_count() or 1) // len(names))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)
    passed = True
    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        remotes = {name: [Remote(name, side, arguments, caches) for side in SIDES] for name in names}
        everyone = [side for sides in remotes.values() for side in sides]
        for side in everyone:
            stack.callback(side.close)
        for side in everyone:  # Compiling uses the GPU too, so nothing is timed until all have finished.
            side.connection.poll(None)
        if arguments.pause:
            input("All have compiled. Press Enter to time them.\n")
        for name, sides in remotes.items():
            try:
                passed &= compare(name, sides, arguments)
            except (RuntimeError, EOFError, OSError) as error:
                print(f"{name} failed: {str(error) or 'a process has ended'}", flush=True)
                passed = False
            for side in sides:
                side.close()
    return passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "programs",
        nargs="*",
        default=["table", "seeded"],
        help=f"table ({', '.join(TABLE)}), seeded, timm/NAME or transformers/TYPE; by default the first two",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="picks five models of timm and five of transformers"
    )
    parser.add_argument("--layers", type=int, help="at most this many layers, for a quick look")
    parser.add_argument("--jobs", type=int, default=8, help="programs that compile side by side")
    parser.add_argument("--rounds", type=int, default=9, help="timings of each side")
    parser.add_argument("--kernels", type=int, default=0, help="print this many of each side's top kernels")
    parser.add_argument("--pause", action="store_true", help="wait for Enter between compiling and timing")
    parser.add_argument("--backend-only", action="store_true", help="leave out `optimize`")
    parser.add_argument("--mode", help="torch.compile's mode for both sides, in place of each program's own")
    parser.add_argument(
        "--device", default="cuda", help="cpu tries out this script, and measures nothing of use"
    )
    arguments = parser.parse_args()
    groups = {"table": list(TABLE), "seeded": seeded(arguments.seed)}
    arguments.programs = list(
        dict.fromkeys(n for each in arguments.programs for n in groups.get(each, [each]))
    )
    for name in arguments.programs:
        if name not in TABLE and not name.startswith(("timm/", "transformers/")):
            parser.error(f"there is no program {name!r}")
    if arguments.rounds < 2 or arguments.jobs < 1:
        parser.error("--rounds must be at least 2, and --jobs at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a PyTorch built for CUDA")
    gpu = torch.cuda.get_device_name() if arguments.device == "cuda" else "NO GPU"
    cut = f"; CUT TO {arguments.layers} LAYERS, so not the real programs" if arguments.layers else ""
    print(f"{gpu}, PyTorch {torch.__version__}{cut}")
    print(f"{'':<38}{'ms a step':^18}{'':>25}{'error against fp32':>20}{'first call, s':>15}")
    print(f"{'':<38}{'stock':>9}{'own':>9}{'speedup':>9}  {'quartiles':<14}", end="")
    print(f"{'stock':>10}{'own':>10}{'stock':>7}{'own':>6}", flush=True)
    names, jobs = arguments.programs, arguments.jobs
    passed = [run_together(names[at : at + jobs], arguments) for at in range(0, len(names), jobs)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
