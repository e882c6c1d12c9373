"""`compress` with data."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.compression import (
    NETWORKS,
    Tied,
    correlated,
    network_of,
    output,
    padded,
    pictures,
    size,
    words,
)
from tests.helpers import distance
from warpfit.nn import TuckerLinear, compress
from warpfit.nn.compression import moments
from warpfit.nn.compression.moments import Moments

pytestmark = pytest.mark.filterwarnings("ignore:without data", "ignore:The PyTorch API of nested")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def dense():
    return nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 40))


@pytest.mark.parametrize("name", NETWORKS)
def test_each_architecture_keeps_its_outputs_better_than_without_data(name, device):
    old, inputs = network_of(name, device)
    before = copy.deepcopy(old.state_dict())
    new, table = compress(old, ratio=2, data=map(inputs, range(1, 9)))
    assert 2 <= size(old) / size(new) < 2.1
    assert size(old) - size(new) == (table["size"] - table["new_size"]).sum()
    assert set(table.note) <= {"", "it would not gain enough", "a parent reads its weight"}
    assert (table.note == "a parent reads its weight").sum() <= {"t5": 4, "vit": 1}.get(name, 0)
    assert all(value.equal(before[key]) for key, value in old.state_dict().items())
    assert not {p.data_ptr() for p in new.parameters()} & {p.data_ptr() for p in old.parameters()}
    assert not any(part._forward_hooks for part in new.modules())

    unseen = inputs(0)
    real = ~unseen["src_key_padding_mask"] if name == "encoder" else ...
    errors = [
        distance(output(network, unseen)[real], output(old, unseen)[real])
        for network in (new, compress(old, ratio=2)[0])
    ]
    assert errors[0] < 0.9 * errors[1]

    found = new.train()(**unseen)
    getattr(found, "logits", found).square().sum().backward()
    assert all(parameter.grad is not None for parameter in new.parameters())


@pytest.mark.parametrize(("inputs", "outputs", "widest"), [(31, 47, 99), (47, 31, 99), (47, 31, 9)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_has_the_least_error_of_its_rank(
    inputs, outputs, widest, bias, device, monkeypatch
):
    monkeypatch.setattr(moments, "_WIDEST", widest)
    old, x = nn.Linear(inputs, outputs, bias).to(device), correlated(2000, inputs).to(device)
    new, table = compress(old, ratio=3, data=x.split(800))
    y = old(x).detach().double()
    values = torch.linalg.svdvals(y - y.mean(0) if bias else y)
    least = float(values[table["rank"][0][1] :].norm() / y.norm())
    assert distance(new(x), y) == pytest.approx(least, rel=0.01)
    assert table.output_error[0] == pytest.approx(distance(new(x), y), rel=1e-4)
    assert table.rel_error[0] == pytest.approx(distance(new.to_dense(), old.weight), rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1), "padding": (1, 2)},
        {"dilation": 2, "padding": "same", "padding_mode": "reflect"},
        {"groups": 2, "padding": 1, "padding_mode": "circular"},
    ],
    ids=str,
)
@pytest.mark.parametrize("lead", [0, slice(None)])
def test_the_moments_of_a_convolution_are_those_of_its_patches(options, lead, device):
    layer, x = nn.Conv2d(6, 8, (3, 2), bias=False, **options), pictures(0, 2, 6, 9)[lead]
    layer, x = layer.to(device, torch.float64), x.to(device, torch.float64)
    (found := Moments(layer)).add(x)
    means = moments.by_groups(layer) @ found.mean()
    torch.testing.assert_close(means.flatten(), layer(x).movedim(-3, 0).flatten(1).mean(1))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_drops_the_channels_that_its_inputs_lack(groups, device):
    old = nn.Conv2d(32, 32, 3, padding=1, groups=groups, bias=False).to(device, torch.float64)
    x = correlated(80, 16, 16, 32, rank=2).movedim(-1, 1).to(device, torch.float64)
    new, table = compress(old, ratio=4, data=x.split(10))
    assert table["rank"][0][1] >= 3 * groups
    assert distance(new(x), old(x)) < 0.02 < 0.7 < table.rel_error[0]


def test_a_weight_with_a_folded_structure_keeps_it():
    old = nn.Linear(144, 100)
    old.weight.data = TuckerLinear((12, 12), (10, 10), 4).to_dense()
    new, table = compress(old, ratio=20, data=torch.randn(500, 144))
    assert (new.in_shape, table.output_error[0] < 1e-5) == ((12, 12), True)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.unused = (nn.Linear(41, 41) for _ in range(3))

    def forward(self, x):
        return self.loud(x) + 0.01 * self.quiet(x)


def test_the_budget_goes_where_the_output_needs_it():
    _, table = compress(Branches(), ratio=1.4, data=torch.randn(1000, 41))
    assert table.note.tolist() == ["it would not gain enough", "", "the data never reached it"]
    assert table.output_error[0] == table.output_error[2] == 0 < table.output_error[1]


@pytest.mark.parametrize("widest", [99, 9])
@pytest.mark.parametrize("bias", [False, True])
def test_misses_are_regressed_on_the_inputs(widest, bias, device, monkeypatch):
    monkeypatch.setattr(moments, "_WIDEST", widest)
    layer, x = nn.Linear(20, 12, bias).to(device), 7 * torch.randn(9000, 20).to(device) + 3
    change = torch.randn(12, 12).to(device) @ layer.weight.detach()
    with torch.no_grad():
        (found := Moments(layer)).add(x, x @ change.T + 5 * bias)
        weight, shift = found.regression()
    assert distance(weight, change) < 0.03
    assert distance(x.double() @ weight.T + shift * bias, x @ change.T + 5 * bias) < 0.03


def test_later_layers_make_up_for_the_errors_of_earlier_ones(device, monkeypatch):
    old = nn.Sequential(*(nn.Sequential(nn.Linear(47, 47), nn.GELU()) for _ in range(4))).to(device)
    for parameter in old.parameters():
        parameter.data *= 3
    x, unseen = (correlated(9000, 47, seed=seed).to(device) for seed in (0, 1))
    refitted = compress(old, ratio=3, data=x)[0]
    monkeypatch.setattr("warpfit.nn.compression.planning.refit", lambda *_: None)
    alone = compress(old, ratio=3, data=x)[0]
    assert distance(refitted(unseen), old(unseen)) < 0.98 * distance(alone(unseen), old(unseen))


def test_a_tied_head_stays_tied_and_frequent_words_are_kept_best():
    old = Tied()
    new, table = compress(old, ratio=3, data=map(words, range(30)))
    assert table.layer.tolist() == ["head", "mix", "words"]
    assert table["size"].sum() == size(old)
    errors = (new.words.to_dense() - old.words.weight).norm(dim=1)
    assert errors[0] == 0  # the padding
    assert errors[1:4].mean() < 0.7 * errors[100:].mean()
    twin = copy.deepcopy(new).double()
    assert twin.head.embedding is twin.words
    assert twin.head(torch.ones(32).double()).dtype == torch.float64
    with pytest.raises(ValueError, match="it is tied to head, where it is excluded"):
        compress(old, ratio=3, data=[words(0)], exclude="head")


class Placed(nn.Module):
    """Its later positions point in directions that the first do not."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(200, 41), nn.Embedding(64, 41)
        self.words.weight.data = correlated(200, 41, rank=3)
        self.places.weight.data = 3 * torch.eye(41)[torch.arange(64) // 16]
        self.mix = nn.Linear(41, 410)

    def forward(self, x):
        return self.mix(self.words(x) + self.places(torch.arange(x.shape[1])))


def test_layers_are_fitted_to_positions_beyond_the_data():
    old, long = Placed(), words(0, (4, 64))
    new = compress(old, ratio=1.6, data=map(words, range(1, 9)), exclude=["words", "places"])[0]
    assert distance(new(long), old(long)) < 1e-3


def test_a_language_model_generates_and_takes_longer_texts_than_it_saw():
    old, inputs = network_of("gpt2")
    old.transformer.wpe.weight.data = 0.02 * correlated(24, 32, rank=3)
    old.transformer.wpe.weight.data[12:] = 0.02 * correlated(12, 32, rank=3).flip(1)
    new, _ = compress(old, ratio=1.5, data=map(inputs, range(8)))
    positions = [model.transformer.wpe(torch.arange(12, 24)) for model in (new, old)]
    assert distance(*positions) < 0.1
    assert new.generate(words(0, (1, 5)) + 1, min_length=20, max_length=20).shape == (1, 20)


@pytest.mark.parametrize("name", ["bert", "encoder"])
def test_what_lies_under_padding_changes_nothing(name):
    old, inputs = network_of(name)
    batch, results = inputs(1), []
    values, mask = batch.values()
    for filling in (0, 77):
        values[mask if name == "encoder" else mask == 0] = filling
        results.append(output(compress(old, ratio=2, data=batch)[0], inputs(2)))
    assert distance(*results) < 1e-4


@pytest.mark.parametrize("length", [8, 12])
def test_padding_is_found_where_the_sequence_comes_first(length):
    old, results = nn.TransformerEncoderLayer(32, 2, 64).eval(), []
    x, mask = correlated(length, 8, 32), padded(0)[:, :length]
    for filling in (0, 77):
        x[mask.T] = filling
        results.append(compress(old, ratio=2, data={"src": x, "src_key_padding_mask": mask})[0])
    assert distance(*(new(correlated(5, 3, 32)) for new in results)) < 1e-4


class Forecast(nn.Module):
    """It has as many outputs as its embedding has rows, and a level that moves them all."""

    def __init__(self, rows):
        super().__init__()
        self.level, self.head = nn.Linear(41, 41), nn.Linear(41, 96)
        self.hours = nn.Embedding(rows, 1, max_norm=0.1)

    def forward(self, x):
        level = self.level(x).tanh().sum(1, keepdim=True)
        return self.head(x) + level + self.hours(torch.zeros(1).long())


def test_a_regression_is_not_taken_for_words_and_a_network_that_changes_itself_is_copied():
    errors, x = [], torch.randn(2000, 41)
    for rows in (96, 97):
        torch.manual_seed(0)
        before = (old := Forecast(rows)).hours.weight.clone()
        new = compress(old, ratio=1.5, data=x)[0]
        assert old.hours.weight.equal(before)
        errors.append(distance(new(x), old(x)))
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes = nn.Linear(41, 41), nn.Linear(41, 41)

    def forward(self, x):
        return {"logits": self.classes(x), "pred_boxes": self.boxes(x), "hidden_states": (x,)}


def test_every_result_counts():
    errors = compress(Detector(), ratio=2, data=torch.randn(2000, 41))[1].output_error
    assert errors[0] == pytest.approx(errors[1], rel=0.2)


class Lends(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.score = nn.Embedding(200, 32), lambda h, table: h @ table.weight.T

    def forward(self, x):
        return self.score(self.words(x), self.words)


def test_a_read_that_the_code_does_not_show_is_named():
    with pytest.raises(ValueError, match=r"reads the weight of layer 'words'.* exclude"):
        compress(Lends(), ratio=2, data=words(0))


FORMS = {
    "generator": lambda x: (batch for batch in x.split(100)),
    "tuples": lambda x: [(batch,) for batch in x.split(100)],
    "names": lambda x: [{"input": batch} for batch in x.split(100)],
    "labelled": lambda x: DataLoader(TensorDataset(x, torch.arange(len(x))), 100),
    "one batch": lambda x: x,
    "single rows": lambda x: [*x],
    "numpy": lambda x: np.split(x.double().numpy()[::-1], 3),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_gives_the_same_network(form, device):
    old, x = dense().to(device), correlated(300, 48)
    found, expected = (compress(old, ratio=3, data=d)[0] for d in (FORMS[form](x), x.split(100)))
    assert distance(found(x.to(device)), expected(x.to(device))) < 1e-4


def test_batches_are_not_held(monkeypatch):
    old, seen, alive = dense(), [], []
    old[1].register_forward_pre_hook(lambda *_: alive.append(sum(r() is not None for r in seen)))

    def data():
        for seed in range(200):
            seen.append(weakref.ref(batch := correlated(256, 48, seed=seed)))
            yield batch

    compress(old, ratio=3, data=data())
    assert max(alive) <= 2
    assert len(alive) < 2 * 200  # the trials ran on a few of them


def test_modes_statistics_inputs_and_random_numbers_are_left_as_they_were():
    old = nn.Sequential(nn.ReLU(True), dense(), nn.BatchNorm1d(40), nn.Dropout()).train()
    x, generator = correlated(3000, 48), torch.get_rng_state()
    new, again = (compress(old, ratio=3, data=[x])[0] for _ in range(2))
    assert generator.equal(torch.get_rng_state())
    assert x.equal(correlated(3000, 48))
    assert all(part.training for network in (old, new) for part in network.modules())
    assert old[2].num_batches_tracked == new[2].num_batches_tracked == 0
    assert all(map(torch.equal, new.parameters(), again.parameters()))


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1e3, 1e20])
def test_the_scale_of_the_data_does_not_matter(scale):
    old, x = nn.Sequential(nn.Linear(48, 64, False), nn.Linear(64, 40, False)), correlated(300, 48)
    found, expected = (compress(old, ratio=3, data=[s * x])[0] for s in (scale, 1))
    assert distance(found(x), expected(x)) < 1e-4


@pytest.mark.parametrize("x", [torch.zeros(9, 48), torch.ones(9, 48), correlated(1, 48)])
def test_data_with_no_variance_is_still_matched(x):
    old = dense()
    new, table = compress(old, ratio=3, data=[x[:0], x])
    assert distance(new(x), old(x)) < 1e-5
    assert table.rel_error.max() < 0.9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_are_kept(dtype, device):
    old, x = dense().to(device, dtype), correlated(2000, 48).to(device, dtype)
    new, table = compress(old, ratio=2, data=[x])
    assert {p.dtype for p in new.parameters()} == {dtype}
    expected = compress(old.float(), ratio=2, data=[x])[1]
    assert table.output_error.tolist() == pytest.approx(expected.output_error.tolist(), abs=0.02)


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x)


def test_a_network_with_its_own_autocast_and_a_first_sample_far_from_the_rest(device):
    old, x = Mixed(*dense()).to(device), correlated(5000, 48, rank=4).to(device)
    new, _ = compress(old, ratio=2, data=[x[:1] + 300, x])
    assert distance(new(x).float(), old(x).float()) < 0.3


def test_a_compiled_network_is_calibrated_and_a_bar_is_shown(capsys):
    old, x = dense(), correlated(300, 48)
    (compiled := torch.compile(old, backend="eager"))(x)
    new, _ = compress(compiled, ratio=3, data=[x], progress=True)
    assert "compress" in capsys.readouterr().err
    assert distance(new(x), compress(old, ratio=3, data=[x])[0](x)) < 1e-6


def test_ranks_are_aligned_where_that_costs_little():
    old = nn.Sequential(*(nn.Linear(251, 251) for _ in range(6)))
    _, table = compress(old, ratio=2, data=torch.randn(1000, 251))
    assert sum(rank[1] % 8 == 0 for rank in table["rank"].dropna()) >= 3  # one in eight by chance


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([], ValueError, "data has no batches"),
        (3, TypeError, "iterable of batches"),
        ("text", TypeError, "iterable of batches"),
        (["text"], ValueError, "cannot take batch 1"),
        ([torch.ones(2, 48), torch.ones(2, 47)], ValueError, "cannot take batch 2 .*47"),
        ([{"x": torch.ones(2, 48)}], ValueError, "cannot take batch 1 .*'x'"),
        ([torch.full((2, 48), torch.inf)], ValueError, "batch 1 of data gives layer '0' NaN"),
    ],
)
def test_bad_data_is_named(data, error, message):
    with pytest.raises(error, match=message):
        compress(dense(), ratio=2, data=data)


def test_a_ratio_out_of_reach_is_refused_before_the_data_is_read():
    with pytest.raises(ValueError, match="out of reach"):
        compress(dense(), ratio=2, exclude="0", data=map(pytest.fail, ["it was read"]))
