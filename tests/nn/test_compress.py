import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import parametrizations, prune

from tests.helpers import distance
from warpfit.nn import TuckerConv2d, TuckerLinear, compress

pytestmark = pytest.mark.filterwarnings("ignore:without data")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def size(module):
    return sum(p.numel() for p in module.parameters())


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2),
        nn.BatchNorm2d(32),
        nn.Sequential(nn.ReLU(), nn.Conv2d(32, 48, 3, groups=2, padding="same", bias=False)),
        nn.Conv2d(48, 48, 3, groups=48),
        nn.Flatten(),
        nn.Linear(192, 61),
    )


@pytest.mark.parametrize("ratio", [1, 1.2, 3, 10])
def test_the_ratio_is_just_met_and_the_table_is_true(ratio, device):
    old = convolutional().to(device, torch.float64).eval()
    before = copy.deepcopy(old.state_dict())
    new, table = compress(old, ratio=ratio)
    assert ratio <= size(old) / size(new) < 1.02 * ratio
    assert table.layer.tolist() == ["0", "2.1", "3", "5"]
    for row in table.to_dict("records"):
        was, now = (module.get_submodule(row["layer"]) for module in (old, new))
        weight = now.weight if row["note"] else now.to_dense()
        assert (row["size"], row["new_size"]) == (size(was), size(now))
        assert row["rel_error"] == pytest.approx(distance(weight, was.weight), abs=1e-6)
    assert table.note[2] == "it would not gain enough"
    assert new(torch.ones(2, 3, 9, 9, device=device).double()).shape == (2, 61)
    assert not any(module.training for module in new.modules())
    assert not {p.data_ptr() for p in new.parameters()} & {p.data_ptr() for p in old.parameters()}
    assert all(value.equal(before[name]) for name, value in old.state_dict().items())


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_planted_structure_is_found_and_the_rest_is_spared(scale):
    old = nn.Sequential(nn.Linear(144, 100), nn.Linear(100, 20), nn.Conv2d(20, 20, 3))
    old[0].weight.data = TuckerLinear((12, 12), (10, 10), 4).to_dense() * scale
    old[2].weight.data = TuckerConv2d(20, 20, 3, (5, 3)).to_dense().contiguous() * scale
    new, table = compress(old, ratio=6.5)
    assert (new[0].in_shape, type(new[1])) == ((12, 12), nn.Linear)
    assert table.rel_error.max() < 1e-5


def test_a_lone_layer_and_one_of_zeros():
    nn.init.zeros_((old := nn.Linear(30, 20)).weight)
    new, table = compress(old, ratio=2)
    assert (type(new), table.rel_error[0]) == (TuckerLinear, 0)
    assert new(torch.ones(30)).equal(old.bias)


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self._decode(self.called(x))

    def _decode(self, x):
        return x @ self.read.weight


class Loops(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        return sum(linear(x, layer.weight) for layer in self.layers)


class Indexes(nn.Sequential):
    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype))


class Initialises(nn.Module):
    def __init__(self):
        super().__init__()
        self.free = nn.Linear(32, 32)
        nn.init.eye_(self.free.weight[:2])

    def forward(self, x):
        return self.free(x)


class Doubles(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_that_cannot_change_are_left_alone_and_listed():
    parts = {name: nn.Linear(32, 32) for name in ("tied", "twin", "hooked", "pruned", "twice")}
    parts["twin"].weight = parts["tied"].weight
    parts["hooked"].register_forward_hook(lambda *a: -a[-1])
    prune.l1_unstructured(parts["pruned"], "weight", 0.5)
    parts |= {
        "again": parts["twice"],
        "normed": parametrizations.weight_norm(nn.Linear(32, 32)),
        "reads": Reads(),
        "loops": Loops(),
        "indexes": Indexes(nn.Linear(32, 32)),
        "kept": nn.Sequential(nn.Linear(32, 32)),
        "initialises": Initialises(),
        "doubles": Doubles(32, 32),
        "tucker": TuckerLinear(32, 32, 4),
    }
    old = nn.ModuleDict(parts).eval()
    new, table = compress(old, ratio=1.12, exclude="kept")
    notes = dict(zip(table.layer, table.note, strict=True))
    assert {name for name, note in notes.items() if not note} == {
        *("twice", "reads.called", "initialises.free")
    }
    for name, word in [
        *[(name, "shared") for name in ("tied", "twin")],
        *[(name, "hooks") for name in ("hooked", "pruned", "normed")],
        *[(name, "reads") for name in ("reads.read", "loops.layers.0")],
        ("indexes.0", "reads"),
        ("kept.0", "excluded"),
        ("doubles", "Doubles"),
        ("tucker", "already"),
    ]:
        assert word in notes[name]
    assert (new.tied.weight is new.twin.weight, new.again is new.twice) == (True, True)
    with torch.no_grad():
        x = torch.rand(2, 3, 32)
        changed = {name for name in parts if not new[name](x).equal(old[name](x))}
    assert changed == {"twice", "again", "reads", "initialises"}


def test_the_table_rebuilds_a_layer_and_other_state_survives():
    (old := nn.Sequential(nn.Linear(36, 30))).register_buffer("graph", torch.eye(3).to_sparse())
    new, table = compress(torch.compile(old, backend="eager"), ratio=2)
    rebuilt = TuckerLinear(*table.loc[0, ["in_shape", "out_shape", "rank"]])
    rebuilt.load_state_dict(new._orig_mod[0].state_dict())
    torch.testing.assert_close(new(x := torch.rand(2, 36)), rebuilt(input=x))
    with pytest.raises(ValueError, match=r"exclude takes names .* \['head'\]"):
        compress(old, ratio=2, exclude=["0", "head"])


def patched():
    forward = (module := nn.Sequential(nn.Linear(8, 8))).forward
    module.forward = lambda x: -forward(x)
    return module


@pytest.mark.parametrize(
    ("module", "ratio", "error", "message"),
    [
        (nn.Linear(8, 8), 0.5, ValueError, "at least 1"),
        (nn.Linear(8, 8), "3", TypeError, "ratio must be a number"),
        (nn.Linear(8, 8), 50, ValueError, "8 of the 72 parameters cannot .* the most is 3.6"),
        (nn.ConvTranspose1d(8, 8, 3), 2, ValueError, "a ConvTranspose1d has no Tucker form"),
        (nn.LSTM(8, 8), 2, ValueError, "LSTM has no Tucker form"),
        (nn.Embedding(8, 8, max_norm=1), 2, ValueError, "it has max_norm"),
        (nn.MultiheadAttention(8, 2, add_bias_kv=True), 2, ValueError, "adds a key"),
        (patched(), 2, ValueError, "replaced by a function"),
        (nn.Linear(8, 8, device="meta"), 2, ValueError, "no weights yet"),
        ({}, 2, TypeError, "must be a torch.nn.Module"),
    ],
)
def test_bad_input_is_named(module, ratio, error, message):
    with pytest.raises(error, match=message):
        compress(module, ratio=ratio)


def test_a_weight_with_nan_is_named():
    nn.init.constant_((old := nn.Sequential(nn.Linear(8, 8)))[0].weight, torch.nan)
    with pytest.raises(ValueError, match="layer '0' has NaN"):
        compress(old, ratio=2)


def test_without_data_it_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="without data.* fine-tuned") as caught:
        _, table = compress(nn.Linear(30, 30), ratio=2)
    assert caught[0].filename == __file__
    assert "output_error" not in table


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ("*.linear1", ["layers.0.linear1", "layers.1.linear1"]),
        (["layers.1.*.[qk]_proj"], ["layers.1.self_attn.q_proj", "layers.1.self_attn.k_proj"]),
        ("*0.self_attn", [f"layers.0.self_attn.{n}_proj" for n in ("q", "k", "v", "out")]),
    ],
)
def test_exclude_takes_patterns(exclude, expected):
    old = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)
    new, table = compress(old, ratio=2, exclude=exclude, data=torch.randn(9, 5, 32))
    assert table.layer[table.note == "it is excluded"].tolist() == expected
    assert not any(
        isinstance(part, TuckerLinear) for n, part in new.named_modules() if n in expected
    )


def test_without_data_other_kinds_are_cut_only_if_the_ratio_needs_them():
    kinds = nn.Embedding(40, 32), nn.Conv1d(32, 32, 1), nn.TransformerEncoderLayer(32, 2, 32)
    old = nn.ModuleList([nn.Linear(100, 100), *kinds])
    new, table = compress(old, ratio=1.5)
    assert repr(new[1:]) == repr(old[1:])
    assert all(old.get_submodule(name) for name in table.layer)
    assert not compress(old, ratio=4)[1].note.any()


class ReadsAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.free = nn.MultiheadAttention(32, 2), nn.Linear(32, 320)

    def forward(self, x):
        return self.free(linear(x, self.attention.in_proj_weight[:32]))


def test_an_attention_whose_weight_is_read_stays_as_it_is():
    new, table = compress(ReadsAttention(), ratio=2)
    assert table.note.tolist() == ["a parent reads its weight", ""]
    assert new(torch.ones(32)).shape == (320,)
