import io
import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from tests.compression import NETWORKS, correlated, network_of, output
from warpfit.nn import TuckerLinear, compress, restore

pytestmark = pytest.mark.filterwarnings("ignore:without data")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_each_architecture_comes_back_to_the_bit(name, calibrated, device):
    old, inputs = network_of(name, device)
    new, table = compress(old, ratio=2, data=inputs(1) if calibrated else None)
    save_model(new, "new.safetensors")
    table.to_csv("table.csv")
    fresh = network_of(name, device)[0]
    layout = repr(fresh)
    (by_table := restore(fresh, "table.csv")).load_state_dict(new.state_dict())
    for network in (by_table, restore(fresh, "new.safetensors"), pickle.loads(pickle.dumps(new))):
        assert repr(network) == repr(new)
        assert output(network, inputs(0)).equal(output(new, inputs(0)))
    assert repr(fresh) == layout


def test_a_tied_head_is_saved_once_and_a_model_from_meta_loads():
    old, inputs = network_of("tied")
    new, table = compress(old, ratio=2, data=inputs(1))
    save_file(new.state_dict(), "new.safetensors")
    with torch.device("meta"):
        empty = NETWORKS["tied"][0]()
    (found := restore(empty, table)).load_state_dict(load_file("new.safetensors"), assign=True)
    assert output(found, inputs(0)).equal(output(new, inputs(0)))


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "vit"])
def test_save_pretrained_says_how_to_open_its_file(name):
    old, inputs = network_of(name)
    new, _ = compress(old, ratio=2, data=inputs(1))
    with pytest.warns(UserWarning, match="random numbers.*restore"):
        new.save_pretrained("folder", max_shard_size="20KB")
    with pytest.warns(UserWarning, match="random numbers"):
        getattr(new, "encoder", new.base_model).save_pretrained("inner")
    found = restore(network_of(name)[0], "folder")
    assert output(found, inputs(0)).equal(output(new, inputs(0)))


def test_channels_last_is_kept():
    old, inputs = network_of("resnet")
    new, _ = compress(old.to(memory_format=torch.channels_last), ratio=2, data=inputs(1))
    save_model(new, "new.safetensors")
    for network in (new, found := restore(old, "new.safetensors")):
        weights = (p for p in network.parameters() if p.ndim == 4)
        assert all(w.is_contiguous(memory_format=torch.channels_last) for w in weights)
    assert output(found, inputs(0)).equal(output(new, inputs(0)))


def numbered():
    """Its layers "1.1" and "1.10" are one number."""
    inner = nn.Sequential(*(nn.Linear(36, 36) if i in (1, 10) else nn.Tanh() for i in range(11)))
    inner[1].weight.data = TuckerLinear((6, 6), (6, 6), 2).to_dense()
    return nn.Sequential(nn.Linear(3, 36), inner, nn.Unflatten(1, (12, 3)), nn.Conv1d(12, 40, 3))


def written(table, name, encoding="utf-8", **options):
    if name.endswith(".json"):
        table.to_json(name, **options)
    else:
        table.to_csv(name, encoding=encoding, **options)
    return name


TABLES = {
    "frame": lambda t: t,
    "reversed": lambda t: t[::-1],
    "records": lambda t: t.to_dict("records"),
    "json text": lambda t: t.to_json(),
    "json parsed": lambda t: json.loads(t.to_json()),
    "json by pandas": lambda t: pd.read_json(io.StringIO(t.to_json())),
    "csv text": lambda t: t.to_csv(index=False),
    "csv by pandas": lambda t: pd.read_csv(written(t, "t.csv")),
    "spreadsheet": lambda t: written(
        t, "t.CSV", "utf-8-sig", sep=";", index=False, lineterminator="\r\n"
    ),
    **{
        o: lambda t, o=o: written(t, "t.json", orient=o)
        for o in ("records", "split", "index", "table")
    },
}


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.parametrize("make", [numbered, lambda: nn.Linear(3, 90), lambda: nn.Embedding(50, 9)])
def test_the_table_is_read_in_each_form(form, make):
    new, table = compress(make(), ratio=1.2)
    assert repr(restore(make(), TABLES[form](table))) == repr(new)


def test_a_restored_network_can_be_compressed_and_restored_again():
    old, x = numbered(), correlated(99, 3)
    once, first = compress(old, ratio=1.3, data=x, exclude="3")
    twice, second = compress(once, ratio=1.2, data=x)
    save_model(twice, "twice.safetensors")
    assert repr(restore(restore(old, first), second)) == repr(twice)
    assert restore(old, "twice.safetensors")(x).equal(twice(x))


def test_bad_input_is_named(tmp_path):
    new, table = compress(numbered(), ratio=3)
    save_model(new, "new.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "new.safetensors").read_bytes()[:-9])
    wider = numbered()
    wider[1][1] = nn.Linear(36, 37)
    for module, source, error, message in [
        (nn.Linear(3, 3), table, ValueError, r"no layer '\d"),
        (wider, table, ValueError, "'1.1' is not the one that was compressed.* 37 outputs"),
        (wider, "new.safetensors", ValueError, "'1.1' is not the one"),
        (numbered()[:2], "new.safetensors", ValueError, "another architecture.*3.(core|expand)"),
        (numbered(), "cut.safetensors", ValueError, "cut.safetensors .* damaged"),
        (numbered().to("meta"), "new.safetensors", ValueError, "meta device"),
        (new, table, ValueError, "as it was before"),
        (numbered(), table.drop(columns="rank"), ValueError, r"no columns \['rank'\]"),
        (numbered(), table.assign(rank="(4, x)"), ValueError, "no shape or rank"),
        (numbered(), table.iloc[[1]].assign(layer=1.1), ValueError, "could be any of"),
        (numbered(), written(table, "t.csv", "utf-16"), ValueError, "t.csv .* UTF-8"),
        (numbered(), "absent.json", FileNotFoundError, "absent.json"),
        (numbered(), table[:0], ValueError, "no rows"),
        (numbered(), new.state_dict(), TypeError, "is a state_dict"),
        (numbered(), 3, TypeError, "table must be"),
        (table, numbered(), TypeError, "module must be"),
    ]:
        with pytest.raises(error, match=message):
            restore(module, source)


SAVED = Path(__file__).parents[1] / "saved" / "compressed-format-1"


@pytest.mark.parametrize("name", ["tied", "conv1d", "conv3d", "encoder"])
def test_what_a_release_saved_gives_the_same_outputs(name):
    stored, old = load_file(SAVED / "calls.safetensors"), network_of(name)[0]
    call = {key.split()[1]: x for key, x in stored.items() if key.split()[0] == name}
    expected = call.pop("output")
    networks = [restore(old, SAVED / f"{name}.safetensors")]
    networks += [torch.load(SAVED / f"{name}.pt", weights_only=False)]
    for suffix in ("csv", "json"):
        networks.append(restore(old, SAVED / f"{name}.{suffix}"))
        load_model(networks[-1], SAVED / f"{name}.safetensors")
    for network in networks:
        torch.testing.assert_close(output(network, call), expected, rtol=1e-4, atol=1e-4)
