import pytest
import torch
from torch import nn

from tests.helpers import normal
from warpfit.nn.attention import SplitAttention


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "bias": False}, {"kdim": 5, "vdim": 7}], ids=str
)
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both", "by heads"])
@pytest.mark.parametrize("batch", [None, 3])
def test_it_gives_what_pytorchs_attention_does(options, masks, batch, device):
    torch.manual_seed(0)
    whole = nn.MultiheadAttention(12, 2, 0.5, **options).to(device, torch.float64).eval()
    for parameter in whole.parameters():
        nn.init.normal_(parameter, std=0.3)
    lead = (6,) if batch is None else (batch, 6) if whole.batch_first else (6, batch)
    inputs = [
        normal(*lead, n, seed=i, device=device) for i, n in enumerate((12, whole.kdim, whole.vdim))
    ]
    padding = torch.arange(6, device=device) > torch.arange(2, 5, device=device)[:, None]
    given = {}
    if masks in ("padding", "both"):
        given["key_padding_mask"] = padding if batch else padding[0]
    if masks in ("causal", "both"):
        given |= {"attn_mask": torch.ones(6, 6, device=device).triu(1).bool(), "is_causal": True}
    if masks == "by heads":
        given["attn_mask"] = normal(2 * (batch or 1), 6, 6, device=device)
    for weights in ({}, {"need_weights": False}, {"average_attn_weights": False}):
        found = SplitAttention(whole)(*inputs, **given, **weights)
        torch.testing.assert_close(found, whole(*inputs, **given, **weights))
