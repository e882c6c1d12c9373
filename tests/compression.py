"""Small networks of each kind that `compress` takes, with their inputs."""

import pytest
import torch
from torch import nn


def size(module):
    return sum(p.numel() for p in module.parameters())


def correlated(*shape, rank=None, seed=0):
    """Normal values off centre, whose last axis has a falling spectrum, the same for any seed."""
    generator = torch.Generator().manual_seed(width := shape[-1])
    mixing = torch.randn(width, width, generator=generator) * 0.85 ** torch.arange(width)[:, None]
    generator.manual_seed(1000 + seed)
    return torch.randn(*shape[:-1], rank or width, generator=generator) @ mixing[:rank] + 1


def words(seed, shape=(8, 12)):
    """Of 200, most of them rare."""
    return (200 * torch.rand(shape, generator=torch.Generator().manual_seed(seed)) ** 4).long()


def padded(seed):
    return torch.arange(12) >= 4 + words(seed, (8, 1)) % 9


def pictures(seed, order=2, channels=3, side=32):
    return correlated(4, *[side] * order, channels, seed=seed).movedim(-1, 1).contiguous()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 200)
        self.mix, self.words = nn.Linear(32, 32), nn.Embedding(200, 32, padding_idx=0)
        self.head.weight = self.words.weight
        self.words.weight.data /= 4

    def forward(self, x):
        return self.head(self.mix(self.words(x)).tanh())


def hugging_face(name, **sizes):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes))


def sentences(seed):
    return {"input_ids": words(seed), "attention_mask": (~padded(seed)).long()}


def convolutional(order):
    kind = getattr(nn, f"Conv{order}d")
    first = kind(6, 24, 3, padding=1, padding_mode="circular")
    return nn.Sequential(
        first, nn.ReLU(), kind(24, 24, 3, 2, groups=2), kind(24, 40, 1, bias=False)
    )


_BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
_GPT = {
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 24,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
# Each has a function that makes the network, and one of a seed that makes its arguments.
NETWORKS = {
    "tied": (Tied, lambda seed: {"x": words(seed)}),
    "conv1d": (lambda: convolutional(1), lambda seed: {"input": pictures(seed, 1, 6, 40)}),
    "conv3d": (lambda: convolutional(3), lambda seed: {"input": pictures(seed, 3, 6, 7)}),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2),
        lambda seed: {
            "src": correlated(8, 12, 32, seed=seed),
            "src_key_padding_mask": padded(seed),
        },
    ),
    "transformer": (
        lambda: nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
        lambda seed: {
            "src": correlated(8, 12, 32, seed=seed),
            "tgt": correlated(8, 9, 32, seed=-seed),
        },
    ),
    "gpt2": (lambda: hugging_face("GPT2LMHeadModel", vocab_size=200, **_GPT), sentences),
    "bert": (lambda: hugging_face("BertForMaskedLM", vocab_size=200, **_BERT), sentences),
    "distilbert": (
        lambda: hugging_face(
            "DistilBertForSequenceClassification",
            vocab_size=200,
            dim=32,
            n_layers=1,
            n_heads=2,
            hidden_dim=64,
        ),
        sentences,
    ),
    "t5": (
        lambda: hugging_face("T5ForConditionalGeneration", vocab_size=200, **_T5),
        lambda seed: sentences(seed) | {"decoder_input_ids": words(seed + 99, (8, 7))},
    ),
    "vit": (
        lambda: hugging_face("ViTForImageClassification", image_size=32, patch_size=4, **_BERT),
        lambda seed: {"pixel_values": pictures(seed)},
    ),
    "resnet": (
        lambda: pytest.importorskip("timm").create_model(
            "resnet10t", channels=(16, 16, 32, 32), num_classes=10, zero_init_last=False
        ),
        lambda seed: {"x": pictures(seed)},
    ),
}


def network_of(name, device="cpu"):
    """It, and a function of a seed that gives its arguments."""
    make, arguments = NETWORKS[name]
    return make().to(device).eval(), lambda seed: {
        k: x.to(device) for k, x in arguments(seed).items()
    }


@torch.no_grad()
def output(network, arguments):
    found = network(**arguments)
    return getattr(found, "logits", found)
