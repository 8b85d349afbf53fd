"""A test that takes `device` runs twice: on the simulation, and on a GPU if there is one."""

import os
from collections.abc import Iterator

import pytest
import torch
from simulation import SimulatedGpu
from torch._functorch.aot_autograd import make_boxed_func

from tilehound import _attention_operator, _cuda, _gpus, _native


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("TILEHOUND_TEST_CACHE") or str(folder))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        patch.delenv("TILEHOUND_DB", raising=False)
        yield


@pytest.fixture(autouse=True)
def fresh_state() -> None:
    torch.manual_seed(1)
    torch.compiler.reset()
    _gpus.serve(None, "mixed")
    _gpus.constrain()
    _attention_operator._without_lse.clear()


def simulate(monkeypatch: pytest.MonkeyPatch) -> SimulatedGpu:
    """Makes the package take CPU tensors for a GPU's."""
    gpu = SimulatedGpu()
    monkeypatch.setattr(_native, "open_gpu", lambda *_: gpu)
    monkeypatch.setattr(_gpus, "_all", [])
    monkeypatch.setattr(_cuda, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(_cuda, "current_device", lambda: -1)
    monkeypatch.setattr(_cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(_cuda, "current_stream", lambda _: 0)
    monkeypatch.setattr(_cuda, "empty", vars(torch._C._dynamo.guards)["_empty_strided_cpu"])
    return gpu


@pytest.fixture
def simulated(monkeypatch: pytest.MonkeyPatch) -> SimulatedGpu:
    return simulate(monkeypatch)


@pytest.fixture
def cuda() -> str:
    if not torch.cuda.is_available():
        assert os.environ.get("TILEHOUND_REQUIRE_GPU") != "1", (
            "TILEHOUND_REQUIRE_GPU is set, but there is no GPU"
        )
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=["simulated", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    request.getfixturevalue(request.param)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def uncompiled(monkeypatch: pytest.MonkeyPatch) -> None:
    """The backend's graphs run as they are once they have been rewritten."""

    def as_it_is(module: torch.fx.GraphModule, *_: object, **__: object) -> object:
        module.graph.lint()
        return make_boxed_func(module.forward)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", as_it_is)
