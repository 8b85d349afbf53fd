"""generate() on the fused decoding step, against transformers' own."""

import copy
import pickle
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from packed_cases import random_case
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import tilehound
from tilehound._decode import steps
from tilehound._quantized.layer import become_packed

CACHE = (
    "cache"
    if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__dataclass_fields__
    else "past_key_values"
)
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "vocab_size": 203,
}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        }
    },
    "mistral": {"sliding_window": 9},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": {"tie_word_embeddings": True},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 20},
    "gemma": {},
    "gemma2": SLIDING
    | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16},
    "gemma3_text": SLIDING | {"query_pre_attn_scalar": 16},
    # Each token takes all experts, so that no near-tie can change its choice.
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3, "sliding_window": 9},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}


def make_model(device, kind="llama", dtype=torch.bfloat16, **changes):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(kind, **SIZES | special | MODELS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(
                torch.randn_like(weight) * 0.1 if weight.ndim > 1 else weight + torch.randn_like(weight) * 0.3
            )
    return model.to(device, dtype)


def fused_copy(model):
    return tilehound.optimize(copy.deepcopy(model))


def prompts(device, lengths=(12, 5, 9)):
    mask = torch.stack([torch.arange(max(lengths)) >= max(lengths) - length for length in lengths]).long()
    return {
        "input_ids": (torch.randint(2, 200, mask.shape) * mask).to(device),
        "attention_mask": mask.to(device),
    }


def generate(model, inputs, steps_taken, **options):
    with mock.patch.object(steps.Steps, "step", autospec=True, side_effect=steps.Steps.step) as step:
        result = model.generate(**inputs, **options)
    assert step.call_count == steps_taken
    return result


class Forced(transformers.LogitsProcessor):
    """Makes every model take the same path, so that near-ties cannot part them."""

    def __init__(self, tokens):
        self.tokens = tokens

    def __call__(self, ids, scores):
        return scores.scatter(1, self.tokens[:, ids.shape[1], None].to(scores.device), 1e4)


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def logit_errors(model, inputs, count, fused=None, steps_taken=None, **options):
    """The fused steps' and stock's, by step and sequence."""
    forced = Forced(torch.randint(2, 200, (len(inputs["input_ids"]), 300)))
    options |= {
        "max_new_tokens": count,
        "logits_processor": [forced],
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    exact = torch.stack(copy.deepcopy(model).float().generate(**inputs, **options).logits)
    stock = torch.stack(copy.deepcopy(model).generate(**inputs, **options).logits)
    steps_taken = count - 1 if steps_taken is None else steps_taken
    own = torch.stack(generate(fused or fused_copy(model), inputs, steps_taken, **options).logits)
    return [(each - exact).square().mean(2).sqrt() for each in (own, stock)]


def require_logits_as_good_as_stock(*arguments, **options):
    errors = [each.square().mean(1).sqrt() for each in logit_errors(*arguments, **options)]
    assert (errors[0] <= 2 * errors[1].clamp(min=errors[1].mean())).all()


@pytest.mark.parametrize("kind", MODELS)
def test_every_steps_logits_are_within_twice_stocks_error(device, kind):
    require_logits_as_good_as_stock(
        make_model(device, kind), prompts(device), 200 if device == "cuda" else 14
    )


@pytest.mark.parametrize(
    ("kind", "lengths", "changes"),
    [
        ("mixtral", (7,), {"num_local_experts": 8}),
        ("qwen3_moe", (4, 9, 2), {"num_experts": 40, "norm_topk_prob": True, "dtype": torch.float16}),
        ("qwen3_moe", (3,) * 19, {"num_experts": 6, "use_sliding_window": True, "sliding_window": 5}),
    ],
)
def test_each_token_takes_its_own_experts(device, kind, lengths, changes):
    model = make_model(device, kind, **changes | {"num_experts_per_tok": 2})
    own, stock = logit_errors(model, prompts(device, lengths), 60 if device == "cuda" else 12)
    # On either side, a near-tie gives a few steps other experts.
    assert (own.quantile(0.7, 0) <= 2 * stock.quantile(0.7)).all()


def test_f16_takes_weights_and_embeddings_far_from_one(device):
    model = make_model(device, dtype=torch.float16)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 2e4
        model.model.layers[0].input_layernorm.weight[0] = 8
    require_logits_as_good_as_stock(model, prompts(device, (6, 6)), 5)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_static_cache_compiles_nothing(device, kind):
    options = {"cache_implementation": "static", "disable_compile": True}
    require_logits_as_good_as_stock(make_model(device, kind), prompts(device), 8, **options)


def test_the_cache_grows(device, monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_ROOM", 1)
    require_logits_as_good_as_stock(make_model(device), prompts(device, (3, 2)), 20)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "top_k": 3, "temperature": 0.7}])
def test_sequences_stop_and_stream_as_stocks_do(device, sampling):
    model, inputs = make_model(device), prompts(device)
    script = torch.randint(2, 100, (3, 40))
    script[0, 14] = script[1, 12] = script[2, 17] = 150
    found = []
    for each, steps_taken in ((model, 0), (fused_copy(model), 6)):
        streamer = Recorder()
        options = {
            "eos_token_id": 150,
            "max_new_tokens": 20,
            "logits_processor": [Forced(script)],
            "streamer": streamer,
        }
        found.append((generate(each, inputs, steps_taken, **options, **sampling).tolist(), streamer.seen))
    assert found[0] == found[1]
    assert found[1][0][1][12:] == [150, 0, 0, 0, 0, 0]


def test_sampling_draws_what_stock_draws(device):
    def flatten(_, scores):
        return torch.zeros_like(scores)

    model, inputs = make_model(device), prompts(device)
    found = []
    for each in (model, fused_copy(model)):
        torch.manual_seed(5)
        found.append(
            each.generate(**inputs, max_new_tokens=9, do_sample=True, top_k=0, logits_processor=[flatten])
        )
    assert torch.equal(*found)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_callers_cache_ends_as_stocks_and_goes_on(device, kind):
    model, inputs = make_model(device, kind), prompts(device, (7,))
    script = torch.randint(2, 100, (1, 40))
    script[0, 11] = script[0, 19] = 150
    caches = []
    for each in (model, fused_copy(model)):
        cache = DynamicCache(config=model.config)
        options = {
            CACHE: cache,
            "eos_token_id": 150,
            "max_new_tokens": 20,
            "logits_processor": [Forced(script)],
        }
        ids = each.generate(inputs["input_ids"], **options)
        ids = torch.cat([ids, ids[:, :2]], 1)
        assert each.generate(ids, **options).shape[1] == 20
        caches.append(cache)
    assert caches[0].get_seq_length() == caches[1].get_seq_length() == 19
    for stock, own in zip(caches[0].layers, caches[1].layers, strict=True):
        torch.testing.assert_close((own.keys, own.values), (stock.keys, stock.values), atol=0.25, rtol=0.05)


def test_steps_at_other_lengths_compile_nothing(device):
    fused = fused_copy(make_model(device))
    generate(fused, prompts(device), 3, max_new_tokens=4)
    inputs = prompts(device, (300, 1, 40))
    fused.generate(**inputs, max_new_tokens=1)  # The prefill may want kernels of its own.
    compiled = tilehound.stats()["kernels_compiled"]
    generate(fused, inputs, 6, max_new_tokens=7)
    assert tilehound.stats()["kernels_compiled"] == compiled


def test_weights_are_read_anew_at_each_call(device):
    model = make_model(device)
    fused = fused_copy(model)
    fused.generate(**prompts(device), max_new_tokens=3)
    for each in (model, fused):
        down = each.model.layers[1].mlp.down_proj
        down.weight = torch.nn.Parameter(-down.weight)
    require_logits_as_good_as_stock(model, prompts(device), 4, fused)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 2.0}


@pytest.mark.parametrize(
    ("kind", "rotation", "limit", "steps_taken"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 9.0}, 16, 3),
        ("llama", {"rope_type": "dynamic", "factor": 9.0}, 8, 0),
        ("llama", LONGROPE, 16, 4),
        ("llama", LONGROPE, 11, 8),
        ("phi3", LONGROPE, 16, 4),
    ],
)
def test_steps_are_fused_while_the_rotation_stays_the_same(device, kind, rotation, limit, steps_taken):
    rotation = rotation | {"rope_theta": 500.0}
    sizes = {"max_position_embeddings": limit}
    if "long_factor" in rotation:
        rotation["original_max_position_embeddings"] = limit
        sizes = {"max_position_embeddings": 2 * limit, "original_max_position_embeddings": limit}
    model = make_model(device, kind, rope_parameters=rotation, partial_rotary_factor=1.0, **sizes)
    require_logits_as_good_as_stock(model, prompts(device), 9, steps_taken=steps_taken)
    generate(fused_copy(model), prompts(device), steps_taken, max_new_tokens=9)  # It need not keep a cache.


def test_a_batch_of_more_than_16_is_one_launch(device):
    model = make_model(device, intermediate_size=192)
    require_logits_as_good_as_stock(model, prompts(device, [1 + each % 19 for each in range(40)]), 3)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_a_packed_model_is_fused(device, kind):
    model, inputs = (
        make_model(device, kind, intermediate_size=192, tie_word_embeddings=kind == "phi3"),
        prompts(device),
    )
    packed = tilehound.optimize(copy.deepcopy(model), pack="lossless")
    assert packed.model.layers[0].mlp.down_proj.packed.layout
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    own, dense = (
        torch.stack(generate(each, inputs, 3, **options).logits)[:2] for each in (packed, fused_copy(model))
    )
    assert (own - dense).norm() < 0.02 * dense.norm()


@pytest.mark.parametrize("variant", ["int4 32 zeros", "fp8 block"])
def test_quantised_layers_that_are_joined_take_two_launches_for_19_sequences(device, variant):
    """Phi-3's K and up begin within a block of 128 rows."""
    model = make_model(device, "phi3", intermediate_size=192, num_attention_heads=6, num_hidden_layers=1)
    quantised = copy.deepcopy(model)
    for dense, layer in zip(model.modules(), list(quantised.modules()), strict=True):
        if isinstance(dense, torch.nn.Linear):
            given, weight = random_case(variant, dense.weight.shape, device)
            given["scales"] /= 8
            dense.weight.data.copy_(weight / 8)
            become_packed(layer, tilehound.pack_weight(**given), None, torch.bfloat16, None)
    require_logits_as_good_as_stock(model, prompts(device, range(1, 20)), 3, tilehound.optimize(quantised))


@pytest.mark.parametrize("kind", ["qwen3", "phi3"])
def test_block_scaled_fp8_layers_are_read_where_they_lie(device, kind):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model = make_model(device, kind, hidden_size=256, intermediate_size=384, head_dim=64)
    quantised = copy.deepcopy(model)
    for name, dense in model.model.named_modules():
        if isinstance(dense, torch.nn.Linear):
            layer = FP8Linear(dense.in_features, dense.out_features, (128, 128)).to(device)
            layer.weight.data.copy_(torch.randn(dense.weight.shape))
            scales = layer.weight_scale_inv.data.copy_(torch.randint(2, 8, layer.weight_scale_inv.shape) / 64)
            dense.weight.data.copy_(layer.weight.float() * scales.kron(scales.new_ones(128, 128)))
            quantised.model.set_submodule(name, layer)
    # The prefill rounds its activations to FP8. A prompt of one token leaves little of that in the cache.
    own, _ = logit_errors(model, prompts(device, (1, 1)), 12, tilehound.optimize(quantised))
    assert (own[-6:] < own[0]).all()


def test_a_batch_too_large_for_one_launch_takes_two(device):
    model, inputs = make_model(device), prompts(device, range(1, 20))
    require_logits_as_good_as_stock(model, inputs, 3)
    generate(
        fused_copy(model), inputs, 0, max_new_tokens=3, cache_implementation="static", disable_compile=True
    )


def test_large_experts_are_not_read_twice(simulated, monkeypatch):
    model, inputs = fused_copy(make_model("cpu", "mixtral")), prompts("cpu", (2,) * 17)
    size = sum(each.nbytes for each in model.model.layers[0].mlp.experts.parameters())
    for most, steps_taken in ((size, 1), (size - 1, 0)):
        monkeypatch.setattr(steps, "_MOST_EXPERT_BYTES_TO_SPLIT", most)
        generate(model, inputs, steps_taken, max_new_tokens=2)


@pytest.mark.parametrize("with_image", [False, True])
def test_gemma_3_is_fused_beside_its_vision_tower(device, with_image):
    text = make_model("cpu", "gemma3_text", final_logit_softcapping=1.0)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=202,
    )
    model, inputs = transformers.Gemma3ForConditionalGeneration(config).eval(), prompts(device, (12, 9))
    model.model.language_model.load_state_dict(text.model.state_dict())
    if with_image:
        inputs["input_ids"][0, 3:7] = 202
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8, device=device)
    inputs["token_type_ids"] = (inputs["input_ids"] == 202).long()
    require_logits_as_good_as_stock(model.to(device, torch.bfloat16), inputs, 4)


def test_a_callers_criteria_stop_single_sequences(device):
    class Longer(transformers.MaxLengthCriteria):
        def __call__(self, ids, scores):
            return torch.tensor([14, 16, 15], device=ids.device) <= ids.shape[1]

    model, inputs = make_model(device), prompts(device)
    options = {"logits_processor": [Forced(torch.randint(2, 100, (3, 40)))], "stopping_criteria": [Longer(1)]}
    options |= {"max_new_tokens": 9, "eos_token_id": 150}
    assert torch.equal(generate(fused_copy(model), inputs, 4, **options), model.generate(**inputs, **options))


def test_stop_strings_keep_the_fused_step(device):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + at): at for at in range(203)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    script = Forced(tokenizer("twelve tokens.stop here", return_tensors="pt").input_ids)
    options = {
        "stop_strings": "st",
        "tokenizer": tokenizer,
        "logits_processor": [script],
        "max_new_tokens": 9,
    }
    ids = generate(fused_copy(make_model(device)), prompts(device, (12,)), 4, **options)
    assert tokenizer.decode(ids[0, 12:]) == "s.st"


def test_an_interrupted_call_leaves_a_callers_cache_as_stock_does(device):
    model = make_model(device)
    for each in (model, fused_copy(model)):
        cache, streamer = DynamicCache(), mock.Mock(**{"put.side_effect": [None] * 4 + [KeyboardInterrupt]})
        with pytest.raises(KeyboardInterrupt):
            each.generate(**prompts(device), max_new_tokens=9, streamer=streamer, **{CACHE: cache})
        assert cache.get_seq_length() == 15


def test_a_cache_of_the_callers_own_class_sees_every_step(simulated):
    cache = type("Forgetful", (DynamicCache,), {})()
    generate(fused_copy(make_model("cpu")), prompts("cpu"), 0, max_new_tokens=3, **{CACHE: cache})


def test_settings_that_change_no_result_keep_the_fused_step(device):
    fused, inputs = fused_copy(make_model(device)).train(), prompts(device)
    for context in (torch.device(device), torch.autocast(device, torch.bfloat16), torch.inference_mode()):
        with context:
            generate(fused, inputs, 2, max_new_tokens=3)
    with torch.autocast(device, torch.float16):
        generate(fused, inputs, 0, max_new_tokens=3)


def test_adapters_are_fused_only_while_they_add_nothing(simulated):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, inputs = peft.get_peft_model(make_model("cpu"), lora).eval(), prompts("cpu")
    fused = fused_copy(model)
    generate(fused, inputs, 0, max_new_tokens=3)
    with model.disable_adapter(), fused.disable_adapter():
        require_logits_as_good_as_stock(model, inputs, 3, fused)
    model.merge_adapter()
    require_logits_as_good_as_stock(model, inputs, 3)


@pytest.mark.filterwarnings("ignore:Position ids")
def test_a_tuned_prompt_is_left_to_peft(simulated):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    fused = fused_copy(peft.get_peft_model(make_model("cpu"), config).eval())
    generate(fused, prompts("cpu"), 0, max_new_tokens=3)
    assert "generate() is fused" not in tilehound.coverage(fused).notes
    generate(fused.get_base_model(), prompts("cpu"), 2, max_new_tokens=3)


def test_the_model_saves_copies_and_pickles(simulated, tmp_path):
    fused = fused_copy(make_model("cpu"))
    fused.save_pretrained(tmp_path)
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path)) is transformers.LlamaForCausalLM
    fused(**prompts("cpu"), output_hidden_states=True)
    for each in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused_copy(make_model("cpu"))))):
        generate(each, prompts("cpu"), 2, max_new_tokens=3)


def test_a_compiled_forward_is_still_transformers_own(simulated):
    fused = fused_copy(make_model("cpu"))
    fused.model.norm.forward = torch.compile(fused.model.norm.forward, backend="eager")
    generate(fused, prompts("cpu"), 2, max_new_tokens=3)


def test_other_models_are_not_touched():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=1)).half()
    assert type(tilehound.optimize(model)) is transformers.GPT2LMHeadModel
