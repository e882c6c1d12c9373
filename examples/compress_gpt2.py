"""Compress a pretrained language model with no fine-tuning, save it, and open it again.

python examples/compress_gpt2.py [TEXT [RATIO [TOKENS]]]

It needs `pip install transformers`, and downloads distilbert/distilgpt2 (Hugging Face, Apache 2.0).
TEXT is a file like those that the model will read. With none, it takes Python's language reference.
"""

import math
import pydoc_data.topics
import sys
from pathlib import Path

import torch
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import warpfit as wf

NAME = "distilbert/distilgpt2"
if len(sys.argv) > 1:
    text = Path(sys.argv[1]).read_text("utf-8")
else:
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
ratio = float(sys.argv[2]) if len(sys.argv) > 2 else 1.5
tokens = int(sys.argv[3]) if len(sys.argv) > 3 else 16_384
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(NAME)
original = AutoModelForCausalLM.from_pretrained(NAME).to(device)
ids = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
rows = ids[: len(ids) // 128 * 128].view(-1, 128)
seen, unseen = (half[torch.randperm(len(half))][: tokens // 128] for half in rows.chunk(2))

smaller, table = wf.nn.compress(original, ratio=ratio, data=seen.split(8))
print(table[["layer", "rank", "size", "new_size", "output_error"]].round(3).to_string(index=False))
save_model(smaller, "smaller.safetensors")

# Later, or elsewhere: this needs the architecture, but not the original weights.
architecture = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME)).eval().to(device)
restored = wf.nn.restore(architecture, "smaller.safetensors")


@torch.no_grad()
def perplexity(model):
    losses = [model(batch, labels=batch).loss * len(batch) for batch in unseen.split(8)]
    return math.exp(sum(losses) / len(unseen))


models = {"original": original, "compressed": smaller, "restored": restored}
perplexities = {name: perplexity(model) for name, model in models.items()}
for name, model in models.items():
    print(f"{name}: {model.num_parameters():,} parameters, perplexity {perplexities[name]:.1f}")

prompt = unseen[:1, :12]
options = {"attention_mask": torch.ones_like(prompt), "pad_token_id": tokenizer.eos_token_id}
print(tokenizer.decode(restored.generate(prompt, max_new_tokens=30, do_sample=True, **options)[0]))
