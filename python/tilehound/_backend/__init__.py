"""torch.compile(model, backend="tilehound"): Inductor, on graphs that have tilehound's operators put in.

The graphs are rewritten where Inductor receives them: after autocast, tensor subclasses and gradients have
been traced away, and before its cache is asked, which therefore never serves an earlier decision.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from .. import _coverage, _native
from .._launch import Call, plan
from .._moe import ACTIVATIONS
from .._tune import tune

NAME = "tilehound"
_TYPES = {_native.F16: "f16", _native.BF16: "bf16", _native.F32: "f32"}
_GATES = {number: name for name, number in ACTIVATIONS.items()}
_LAYOUTS = {getattr(_native, f"LAYOUT_{name.upper()}"): name for name in ("tn", "nn", "nt", "tt")}


def problem_text(call: Call) -> str | None:
    """As `tune` reads it. None for FP8, and for attention that is more than causal."""
    fields: dict[str, Any] = call.fields
    if call.operation.startswith("attention"):
        if (
            set(call.places) - {*"qkvo", "lse", "d_o", "dq", "dk", "dv"}
            or fields["window"]
            or fields["softcap"]
        ):
            return None
        text = "batch={batch},heads={heads},kv_heads={kv_heads},q={queries},kv={keys},d={head_size}"
        flags = ",causal" * fields["causal"] + ",bottom_right" * (fields["alignment"] == _native.BOTTOM_RIGHT)
        return f"{call.operation}:{text.format(**fields)},dtype={_TYPES[fields['type']]}{flags}"
    if call.operation == "moe":
        if fields["format"] != _native.EXPERTS_PLAIN or "packed" in fields:
            return None
        names = ("tokens", "experts", "top", "ranks", "hidden", "intermediate", "interleaved", "transposed")
        text = ",".join(f"{name}={fields[name]}" for name in names)
        return f"moe:{text},dtype={_TYPES[fields['type']]},activation={_GATES[fields['activation']]}"
    if fields["a_type"] not in _TYPES:
        return None
    given = {name.partition("_")[0] for name in call.places}  # A sibling's bias counts.
    plain = "+".join(step for step, operand in (("beta", "c"), ("bias", "bias")) if operand in given)
    return (
        "gemm:m={m},n={n},k={k},".format(**fields)
        + f"{'groups' if 'group_ends' in call.places else 'batch'}={fields['batch']},"
        + f"dtype={_TYPES[fields['a_type']]},out={_TYPES[fields['d_type']]},"
        + f"layout={_LAYOUTS[fields['layout']]},epilogue={fields.get('epilogue') or plain or 'none'}"
    )


def _compile_graph(
    tuning: dict[str, Any] | None, module: GraphModule, *arguments: Any, **options: Any
) -> Any:
    from torch._inductor import compile_fx, config

    from .graph import Unsupported
    from .reductions import concatenates_sums
    from .rewriter import Rewriter, call_of, ordinal_of

    parts = [each for each in module.modules() if isinstance(each, GraphModule)]
    # Leaving the pool waits for it, so the kernels are there before the graph runs or is captured.
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        with unset_fake_temporarily():
            rewriters = [Rewriter(part.graph) for part in parts]
            if tuning is not None:
                problems = set()
                for _, rewrites in (choice for each in rewriters for choice in each.choices()):
                    with suppress(Unsupported):
                        problems.add(problem_text(call_of(max(rewrites, key=lambda each: each.saves_pass))))
                if found := sorted(filter(None, problems)):
                    tune(found, **tuning)
            started = set()
            for part, rewriter in zip(parts, rewriters, strict=True):
                for each in rewriter.rewrite("graph" if config.triton.cudagraphs else "compiled"):
                    if (key := repr((call_of(each), ordinal_of(each)))) not in started:
                        started.add(key)
                        compilers.submit(plan, each.read, each.options, each.tensors, ordinal_of(each))
                part.recompile()
                _coverage.add_compiled(rewriter.work())
        is_faulty = any(concatenates_sums(part.graph) for part in parts)
        with config.patch({"triton.mix_order_reduction": False} if is_faulty else {}):
            return compile_fx.compile_fx_inner(module, *arguments, **options)


class _Backend:
    __name__ = NAME

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        from torch._inductor.compile_fx import compile_fx

        options = dict(options or {})
        tuning = options.pop("tune", None)
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)
        if tuning is None:
            tuning = inductor.config.get("max_autotune", False)
        inner = partial(_compile_graph, tuning if isinstance(tuning, dict) else {} if tuning else None)
        # That cache is asked before any rewrite, and cannot tell this backend from Inductor. The tag holds
        # where the environment forces it on.
        tag = torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + NAME)  # type: ignore[attr-defined]
        with torch._functorch.config.patch(enable_autograd_cache=False), tag:
            return compile_fx(module, inputs, inner_compile=inner, config_patches=inductor.config)

    def reset(self) -> None:
        """torch.compiler.reset calls it."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()
        _coverage.forget_compiled()


backend = _Backend()

# An installed package has an entry point, through which PyTorch registers it.
if not entry_points(group="torch_dynamo_backends", name=NAME):
    torch._dynamo.register_backend(backend, NAME)
