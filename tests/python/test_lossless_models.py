"""optimize(model, pack="lossless")."""

import copy
import pickle
import weakref

import pytest
import torch
from checkpoint_cases import assert_same_tensors
from checks import counting
from torch import nn

import tilehound
from tilehound._quantized.layer import PackedLinear


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def layers(device: str = "cpu") -> nn.Sequential:
    return nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 256, bias=False)).to(
        device, torch.bfloat16
    )


def packed(model):
    return tilehound.optimize(copy.deepcopy(model), pack="lossless")


def test_the_dense_weights_are_freed_and_the_state_stays(device):
    model = layers(device)
    stock, weight, bias = copy.deepcopy(model), weakref.ref(model[0].weight), model[0].bias
    tilehound.optimize(model, pack="lossless")
    assert weight() is None
    assert [each is bias for each in model.parameters()] == [True]
    assert sum(each.nbytes for each in model.buffers()) < 0.8 * 2 * stock[0].weight.nbytes
    assert list(model.state_dict()) == list(stock.state_dict())
    x = torch.randn(5, 256, dtype=torch.bfloat16, device=device)
    for twin in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).cpu().to(device)):
        assert_same_tensors(twin.state_dict(), stock.state_dict())
        with counting(own=2):
            torch.testing.assert_close(twin(x), stock(x), atol=0.01, rtol=0.01)


def test_any_state_can_be_loaded_even_one_that_does_not_shrink(device):
    model, other = packed(layers(device)), layers(device)
    noise = torch.randint(-(2**15), 2**15, (128, 256), dtype=torch.int16, device=device).view(torch.bfloat16)
    for state in (other.state_dict() | {"0.weight": noise}, other.state_dict()):
        model.load_state_dict(state)
        assert_same_tensors(model.state_dict(), state)
        assert model[0].packed.is_dense == (state["0.weight"] is noise)
    model.load_state_dict(copy.deepcopy(other).float().state_dict())
    assert_same_tensors(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_cast_is_that_of_the_dense_model(dtype, device):
    stock = layers(device)
    model, x = packed(stock).to(dtype), torch.randn(5, 256, dtype=dtype, device=device)
    assert_same_tensors(model.state_dict(), stock.to(dtype).state_dict())
    torch.testing.assert_close(model(x), stock(x), atol=0.002, rtol=0.002)


def test_the_weight_can_be_read_and_not_written():
    stock = layers()
    layer = packed(stock)[0]
    assert (layer.weight.shape, layer.weight.dtype) == ((128, 256), torch.bfloat16)
    assert torch.equal(layer.weight.data[3:].float(), stock[0].weight[3:].float())
    assert layer.weight[5, ::2].tolist() == stock[0].weight[5, ::2].tolist()
    with torch.inference_mode():
        assert torch.equal(layer.weight.T.float().mul_(2), 2 * stock[0].weight.T.float())
    for change in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: layer.weight[3:].T.mul_(2),
        lambda: layer.weight.chunk(2)[1].zero_(),
        lambda: setattr(layer.weight, "data", stock[0].weight),
        lambda: setattr(layer, "weight", stock[0].weight),
    ):
        with pytest.raises(RuntimeError, match="weight is packed, and cannot be changed"):
            change()
    read = torch.compile(lambda x: x.to(layer.weight.dtype) + layer.weight, backend="eager", fullgraph=True)
    assert torch.equal(read(torch.zeros(1)), stock[0].weight)


def test_pytorchs_own_transformer_layer_runs():
    stock = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True, dtype=torch.bfloat16).eval()
    model, x = packed(stock), torch.randn(1, 3, 128, dtype=torch.bfloat16)
    assert isinstance(model.linear1, PackedLinear)
    torch.testing.assert_close(model(x), stock(x), atol=0.05, rtol=0.02)


def test_adapters_stay_parameters():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=128, target_modules=["0"], init_lora_weights=False)
    stock = peft.get_peft_model(layers(), lora, autocast_adapter_dtype=False)
    model = packed(stock)
    assert isinstance(model.base_model.model[0].base_layer, PackedLinear)
    assert model.get_nb_trainable_parameters()[0] == stock.get_nb_trainable_parameters()[0]


def test_what_cannot_be_packed_is_reported():
    with pytest.warns(RuntimeWarning) as warned:
        packed(layers().float())
    assert "packed nothing: Sequential has no plain" in str(warned[0].message)
    with pytest.raises(ValueError, match="pack is 'int4'; expected 'lossless'"):
        tilehound.optimize(layers(), pack="int4")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_generates_and_saves_as_before(is_tied, device, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 128}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=is_tied)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    model, tokens = packed(stock), torch.tensor([[5, 9, 3]], device=device)
    assert isinstance(model.lm_head, PackedLinear) != is_tied
    assert model.get_memory_footprint() < 0.85 * stock.get_memory_footprint()
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits, atol=0.02, rtol=0.02)
    assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
    model.save_pretrained(tmp_path)
    assert_same_tensors(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())
