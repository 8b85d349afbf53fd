"""Calls of generate() that the fused step would get wrong, and so leaves to transformers."""

import functools
import logging
from operator import attrgetter

import pytest
import torch
import transformers
from test_generate import Forced, fused_copy, generate, make_model, prompts
from torch.utils._pytree import tree_map

import tilehound


def steer(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1)


def replace_forward(model):
    model.model.layers[1].mlp.forward = torch.zeros_like


def drop_out(model):
    model.train().model.layers[1].self_attn.attention_dropout = 0.5


def checkpoint(model):
    model.train().gradient_checkpointing_enable()


def replace_attention(model):
    transformers.AttentionInterface.register("queries", lambda _, q, *__, **___: (q.transpose(1, 2), None))
    model.set_attn_implementation("queries")


def widen_norm(model):
    model.model.layers[0].input_layernorm.float()


def narrow_window(model):
    model.config.sliding_window = 3


def remove_layer(model):
    del model.model.layers[1]


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (steer, {}, "model.layers.0.mlp has a hook"),
        (replace_forward, {}, "model.layers.1.mlp has had its forward replaced"),
        (drop_out, {}, "training mode"),
        (checkpoint, {}, "training mode"),
        (replace_attention, {}, 'its attention is "queries"'),
        (widen_norm, {}, "of one type"),
        (narrow_window, {}, "the config's windows"),
        (remove_layer, {}, "moved or removed"),
        (torch.nn.Module.float, {}, "only f16 or bf16"),
        (id, {"output_hidden_states": True}, "what the layers hold"),
        (id, {"use_cache": False}, "no cache"),
        (id, {"attention_mask": torch.tensor([[1, 0] * 6] * 3)}, "not all on the left"),
        (id, {"num_return_sequences": 11, "do_sample": True}, "tokens is 33"),
        (id, {"num_beams": 2}, ""),
    ],
)
def test_anything_else_is_left_to_transformers(device, caplog, change, options, reason):
    model = make_model(device, "gemma2" if change in (widen_norm, narrow_window) else "llama")
    inputs = prompts(device) | {
        name: each.to(device) if torch.is_tensor(each) else each for name, each in options.items()
    }
    found = []
    with caplog.at_level(logging.INFO, "tilehound"):
        unfused = fused_copy(model)
        unfused.__class__ = type(model)
        for each in (fused_copy(model), unfused):
            change(each)
            torch.manual_seed(3)
            found.append(generate(each, inputs, 0, max_new_tokens=5))
    assert torch.equal(*found)
    assert reason in caplog.text


@pytest.mark.parametrize(
    "target",
    [
        "models.gemma2.modeling_gemma2.apply_rotary_pos_emb",
        "models.gemma2.modeling_gemma2.rotate_half",
        "models.gemma2.modeling_gemma2.Gemma2MLP.forward",
        "models.gemma2.modeling_gemma2.Gemma2RMSNorm._norm",
        "activations.GELUTanh.forward",
    ],
)
def test_a_patch_of_the_models_code_takes_effect(simulated, monkeypatch, target):
    model = make_model("cpu", "gemma2")
    fused, inputs, original = fused_copy(model), prompts("cpu"), attrgetter(target)(transformers)
    patch = functools.wraps(original, updated=())(
        lambda *given, **named: tree_map(torch.neg, original(*given, **named))
    )
    monkeypatch.setattr(f"transformers.{target}", patch)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(
        generate(fused, inputs, 0, **options).logits[0],
        model.generate(**inputs, **options).logits[0],
        atol=0.1,
        rtol=0,
    )
    assert "is patched" in tilehound.coverage(fused).notes[0]


def test_a_function_of_another_model_is_a_patch(simulated, monkeypatch):
    fused, interleaved = fused_copy(make_model("cpu")), transformers.models.cohere.modeling_cohere.rotate_half
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", interleaved)
    generate(fused, prompts("cpu"), 0, max_new_tokens=3)


def replace_weight(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data * -3


@pytest.mark.parametrize("change", [steer, replace_weight])
@pytest.mark.parametrize(("by", "steps_before"), [("processor", 0), ("processor", 3), ("prefix", 1)])
def test_a_change_in_the_middle_of_a_call_takes_effect(device, change, by, steps_before):
    def logits(model):
        def call_back(ids):
            if ids.shape[-1] == 12 + steps_before:
                change(model)

        path = Forced(torch.arange(20).expand(1, -1))
        if by == "processor":
            options = {"logits_processor": [path, lambda ids, scores: call_back(ids) or scores]}
        else:
            options = {"prefix_allowed_tokens_fn": lambda _, ids: call_back(ids) or [7]}
        options |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**inputs, **options).logits)

    stock, inputs = make_model(device), prompts(device, (12,))
    torch.testing.assert_close(logits(fused_copy(stock)), logits(stock), atol=0.5, rtol=0)


def test_coverage_says_whether_generate_is_fused(device):
    def note(model):
        return next(each for each in tilehound.coverage(model).notes if each.startswith("generate()"))

    model = make_model(device)
    assert note(model).endswith("it was not optimized")
    assert note(tilehound.optimize(model)) == "generate() is fused"
    steer(model)
    assert note(model) == "generate() is left to transformers: model.layers.0.mlp has a hook"
    assert "the head size is 48" in note(fused_copy(make_model(device, head_dim=48)))


def swap_experts(model):
    transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS.register("none", lambda _, x, *__: 0 * x)
    model.config._experts_implementation_internal = "none"


def clamp_gate(model):
    model.model.layers[1].mlp.experts._apply_gate = lambda x: x[:, :96].clamp(-1, 1)


def choose_fewer(model):
    model.model.layers[0].mlp.gate.top_k = 1


@pytest.mark.parametrize(
    ("change", "changes", "reason"),
    [
        (swap_experts, {}, 'its experts are "none"'),
        (clamp_gate, {}, "another activation"),
        (choose_fewer, {}, "differ in their routing"),
        (lambda model: tilehound.optimize(model, pack="lossless"), {}, "left to transformers"),
        (id, {"mlp_only_layers": [1]}, "differ in shape"),
    ],
)
def test_other_experts_are_left_to_transformers(simulated, caplog, change, changes, reason):
    change(model := fused_copy(make_model("cpu", "qwen3_moe", **changes)))
    with caplog.at_level(logging.INFO, "tilehound"):
        generate(model, prompts("cpu"), 0, max_new_tokens=3)
    assert reason in caplog.text
