import copy
import pickle
from itertools import islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.func import functional_call, jvp, vmap
from torch.nn.functional import linear

import warpfit as wf
from tests.helpers import DTYPES, distance, normal
from warpfit.nn import TuckerConv2d, TuckerEmbedding, TuckerLinear

FOLDINGS = [
    ((4, 6), (5, 3), (2, 3, 4, 2)),
    (24, 15, 5),
    ((2, 3, 4), (15,), (2, None, 3, 7)),
    ((24,), (3, 1, 5), (None, 2, 1, None)),
]
CONVOLUTIONS = [
    {},
    {"stride": (2, 1), "padding": (1, 2), "bias": False},
    {"dilation": 2, "padding": "same"},
    {"groups": 2, "padding": 1, "padding_mode": "reflect"},
    {"groups": 4, "padding": "same", "padding_mode": "circular"},
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def plain_weight(layer):
    """By einsum, from the parameters alone."""
    split, order = len(layer.in_shape), len(layer.rank)
    axes = [*range(split, order), *range(split)]
    terms = [layer.core.double(), axes]
    for mode, size in enumerate(layer.in_shape + layer.out_shape):
        factor = getattr(layer, f"factor_{mode}")
        factor = torch.eye(size, device=layer.core.device) if factor is None else factor
        terms += [factor.double(), [20 + mode, mode]]
    return torch.einsum(*terms, [20 + axis for axis in axes]).reshape(layer.out_features, -1)


@pytest.mark.parametrize("folding", FOLDINGS, ids=str)
@pytest.mark.parametrize("lead", [(), (0,), (1,), (7,), (2, 3)], ids=str)
@pytest.mark.parametrize("recording", [False, True])
def test_a_linear_layer_applies_its_weight(folding, lead, recording, device):
    layer = TuckerLinear(*folding, bias=lead != (7,), device=device, dtype=torch.float64)
    x = normal(*lead, 48, device=device)[..., ::2]
    with torch.set_grad_enabled(recording):
        found = layer(x)
    assert found.requires_grad == recording
    torch.testing.assert_close(found, linear(x, plain_weight(layer), layer.bias))
    torch.testing.assert_close(layer.to_dense(), plain_weight(layer))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("in_shape", "out_shape"), [((4, 6), (5, 3)), ((24,), (15,)), ((12, 2), (15,))]
)
def test_at_full_rank_a_linear_layer_is_unchanged(in_shape, out_shape, dtype, device):
    old, x = (
        nn.Linear(24, 15, device=device, dtype=dtype),
        normal(9, 24, dtype=dtype, device=device),
    )
    new = TuckerLinear.from_linear(old, in_shape, out_shape, in_shape + out_shape)
    assert distance(new(x), old(x)) < 50 * torch.finfo(dtype).eps


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=str)
@pytest.mark.parametrize("rank", [(12, 8), (None, 8), (12, None), None], ids=str)
def test_at_full_rank_a_convolution_is_unchanged(options, rank, device):
    old = nn.Conv2d(8, 12, (3, 5), device=device, dtype=torch.float64, **options)
    new, x = TuckerConv2d.from_conv(old, rank), normal(2, 8, 11, 12, device=device)
    assert distance(new(x), old(x)) < 1e-13
    assert distance(new(x[0]), old(x[0])) < 1e-13
    assert distance(new.to_dense(), old.weight) < 1e-13
    assert (new.stride, new.padding, new.groups) == (old.stride, old.padding, old.groups)


@pytest.mark.parametrize("order", [1, 3])
def test_convolutions_of_other_orders_are_the_same(order, device):
    options = {"stride": 2, "padding": 1, "groups": 2, "device": device, "dtype": torch.float64}
    old, x = (
        getattr(nn, f"Conv{order}d")(8, 12, 3, **options),
        normal(2, 8, *[5] * order, device=device),
    )
    new = getattr(wf.nn, f"TuckerConv{order}d").from_conv(old, (12, 8))
    assert distance(new(x), old(x)) < 1e-13
    assert distance(new.to_dense(), old.weight) < 1e-13


def test_an_embedding_looks_up_its_weight_and_never_trains_its_padding(device):
    layer = TuckerEmbedding(500, 40, 16, padding_idx=-1, device=device)
    rows = layer(indices := torch.tensor([[3, 499], [0, 3]], device=device))
    torch.testing.assert_close(rows, layer.to_dense()[indices])
    assert layer.to_dense().std().item() == pytest.approx(1, abs=0.1)
    rows.sum().backward()
    assert not rows[0, 1].any()
    assert layer.core.grad.any(1).nonzero().flatten().tolist() == [0, 3]


@torch.no_grad()
@pytest.mark.parametrize("folding", [FOLDINGS[0], ((4, 6), (2, 2), (4, 5, 2, 1))], ids=str)
def test_a_call_sees_parameters_that_changed_since_the_last(folding, device):
    layer, x = (
        TuckerLinear(*folding, device=device),
        normal(1, 24, dtype=torch.float32, device=device),
    )
    first = layer(x)
    before = first.clone()
    layer.core = nn.Parameter(2 * layer.core)
    layer.factor_1.data = layer.factor_1.T.contiguous().T
    torch.testing.assert_close(layer(x), linear(x, layer.to_dense(), layer.bias))
    nn.utils.parametrize.register_parametrization(layer, "factor_2", nn.Tanh())
    torch.testing.assert_close(layer(x), linear(x, layer.to_dense(), layer.bias))
    assert first.equal(before)


def test_a_planted_rank_is_recovered(device):
    planted, old = TuckerLinear(*FOLDINGS[0]), nn.Linear(24, 15, device=device)
    old.weight.data.copy_(planted.to_dense())
    assert distance(TuckerLinear.from_linear(old, *FOLDINGS[0]).to_dense(), old.weight) < 1e-5
    planted, old = TuckerConv2d(8, 12, 3, (6, 4), groups=2), nn.Conv2d(8, 12, 3, groups=2)
    old.to(device).weight.data.copy_(planted.to_dense())
    assert distance(TuckerConv2d.from_conv(old, (6, 4)).to_dense(), old.weight) < 1e-5


def test_conversion_keeps_the_layers_state_and_draws_no_random_numbers():
    old = nn.Linear(24, 15, dtype=torch.bfloat16).eval()
    old.weight.requires_grad_(False)
    before, generator = copy.deepcopy(old), torch.get_rng_state()
    new = TuckerLinear.from_linear(old, *FOLDINGS[0])
    assert {p.dtype for p in new.parameters()} == {torch.bfloat16}
    assert [name for name, p in new.named_parameters() if p.requires_grad] == ["bias"]
    assert not new.training
    assert new.bias.data_ptr() != old.bias.data_ptr()
    assert old.weight.equal(before.weight)
    assert generator.equal(torch.get_rng_state())


@torch.no_grad()
def test_a_parametrized_layer_stays_trainable_and_options_stay_live():
    old = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
    new = TuckerConv2d.from_conv(old, 4)
    assert all(p.requires_grad for p in new.parameters())
    old.stride = new.stride = (2, 2)
    torch.testing.assert_close(new(x := torch.rand(4, 6, 6)), old(x))


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def each_kind(device="cpu", dtype=torch.float32):
    yield TuckerLinear(*FOLDINGS[0]).to(device, dtype), normal(3, 24, dtype=dtype, device=device)
    convolution = TuckerConv2d(4, 6, 3, (4, 2), groups=2, padding=1)
    yield convolution.to(device, dtype), normal(3, 4, 4, 4, dtype=dtype, device=device)
    yield TuckerLinear(24, 15, 5).to(device, dtype), normal(3, 24, dtype=dtype, device=device)


def test_gradcheck(device):
    for layer, x in each_kind(device, torch.float64):
        names, parameters = zip(*layer.named_parameters(), strict=True)

        def call(x, *values, layer=layer, names=names):
            return functional_call(layer, dict(zip(names, values, strict=True)), x)

        assert torch.autograd.gradcheck(call, (x.requires_grad_(), *parameters), nondet_tol=1e-12)


def test_a_new_layer_has_the_scale_of_pytorchs():
    for new, old in [
        (TuckerLinear((16, 16), (8, 16), 6), nn.Linear(256, 128)),
        (TuckerConv2d(32, 64, 3, 16, groups=2), nn.Conv2d(32, 64, 3, groups=2)),
    ]:
        assert (new.to_dense().norm() / old.weight.norm()).item() == pytest.approx(1, abs=0.06)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@torch.no_grad()
def test_pytorchs_tools_see_the_whole_layer(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for layer, x in each_kind(device):
        expected, other = layer(x), x.flip(0)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        traced, exported = torch.jit.trace(layer, other), torch.export.export(layer, (other,))
        for tool in (
            compiled,
            traced,
            exported.module(),
            vmap(layer),
            pickle.loads(pickle.dumps(layer)),
        ):
            assert distance(tool(x), expected) < 1e-5
        assert distance(jvp(layer, (other,), (x,))[1], expected - layer(0 * x)) < 1e-5
        with torch.autocast(device, torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
            assert distance(layer(x), expected) < 0.03


def test_a_released_state_dict_gives_the_same_outputs():
    stored = load_file(
        Path(__file__).parent.with_name("saved") / "tucker-layers-format-1.safetensors"
    )
    for i, (layer, x) in enumerate(islice(each_kind(), 2)):
        own = {name[2:]: value for name, value in stored.items() if name.startswith(f"{i}.")}
        layer.load_state_dict(own)
        assert distance(layer(x), stored[f"output {i}"]) < 1e-6


def with_nan():
    nn.init.constant_((layer := nn.Linear(4, 4)).weight, torch.nan)
    return layer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TuckerLinear((4, 6), 15, (2, 2)), ValueError, "one entry for each"),
        (lambda: TuckerLinear((4, 6), 15, 5), ValueError, r"at most .* \(4, 6, 15\)"),
        (lambda: TuckerLinear((4, 0), 15, 1), ValueError, "in_shape must be at least 1"),
        (lambda: TuckerLinear(4, (), 1), ValueError, "out_shape must have at least one"),
        (lambda: TuckerLinear(4, 4, 0.5), TypeError, "rank must be a whole number"),
        (lambda: TuckerLinear((2, 2), 4, 1)(torch.ones(3, 2, 2)), ValueError, "4 features"),
        (lambda: TuckerLinear.from_linear(nn.Linear(6, 4), 4, 6, 1), ValueError, "6 inputs"),
        (lambda: TuckerLinear.from_linear(nn.ReLU(), 4, 4, 1), TypeError, "torch.nn.Linear"),
        (lambda: TuckerLinear.from_linear(Negated(4, 4), 4, 4, 1), TypeError, "of its own"),
        (lambda: TuckerLinear.from_linear(with_nan(), 4, 4, 1), ValueError, "NaN"),
        (lambda: TuckerConv2d(4, 8, 3, (2, 8)), ValueError, r"\(out_channels, in_channels\)"),
        (lambda: TuckerConv2d(4, 8, 3, 3, groups=2), ValueError, "groups=2 must divide"),
        (lambda: TuckerEmbedding(9, 4, 5), ValueError, "at most embedding_dim"),
        (lambda: TuckerEmbedding(9, 4, 2, padding_idx=9), ValueError, "one of the 9 rows"),
        (lambda: TuckerConv2d.from_conv(nn.Conv1d(4, 4, 3), 2), TypeError, "torch.nn.Conv2d"),
        (lambda: TuckerConv2d.from_conv(nn.LazyConv2d(4, 3), 2), ValueError, "no weights yet"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_public_names():
    layers = [f"Tucker{kind}" for kind in ("Conv1d", "Conv2d", "Conv3d", "Embedding", "Linear")]
    assert wf.nn.__all__ == ["NES", *layers, "compress", "restore"]
