"""Compressing pretrained networks, scored on data that calibration did not see.

`WARPFIT_SAMPLES` names a folder with NLTK's corpora `abc`, `state_union` and `sentence_polarity`,
and a folder `photographs`. The models come from Hugging Face.
"""

import math
import os
import random
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean

import torch
from PIL import Image

import warpfit as wf
from benchmarks.measure import Row, in_turn, timed
from benchmarks.svd_peers import by_svd, second_moments

SAMPLES = Path(os.environ.get("WARPFIT_SAMPLES", ""))


def text_of(pattern):
    return "\n\n".join(path.read_text("utf-8", "ignore") for path in sorted(SAMPLES.glob(pattern)))


def shuffled(items):
    return random.Random(0).sample(items, len(items))


def logits(model, batch):
    return getattr(found := model(**batch), "logits", found)


def perplexity(batches, model):
    return math.exp(mean(model(**b, labels=b["input_ids"]).loss.item() for b in batches))


def agreement_with(original, batches):
    def answers(model):
        return torch.cat([logits(model, batch).argmax(1) for batch in batches])

    expected = answers(original)
    return lambda model: (answers(model) == expected).double().mean().item()


def gpt2(device):
    """The model, its calibration batches, and its scores by name."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def batches(text, tokens, length=128):
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
        rows = torch.stack(shuffled(ids.split(length)[:-1])[: tokens // length])
        return [{"input_ids": batch} for batch in rows.split(1024 // length)]

    articles = shuffled(text_of("abc/*.txt").split("\n\n"))
    seen, unseen = "\n\n".join(articles[:600]), "\n\n".join(articles[600:1200])
    tests = {
        "perplexity": batches(unseen, 16_384),
        "perplexity, 1,024 tokens": batches(unseen, 8192, 1024),
        "perplexity, speeches": batches(text_of("state_union/20*.txt"), 8192),
    }
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    return model, batches(seen, 16_384), {n: partial(perplexity, b) for n, b in tests.items()}


def bert(device):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenize = partial(AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt")

    def batches(lines):
        return [tokenize(lines[i : i + 32]).to(device) for i in range(0, len(lines), 32)]

    lines = shuffled([line for line in text_of("sentence_polarity/rt-*").split("\n") if line])
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).to(device)
    unseen = batches(sorted(lines[-2000:], key=len))
    return model, batches(lines[:512]), {"agreement": agreement_with(model, unseen)}


def resnet(device):
    import timm

    torch.manual_seed(0)
    random.seed(0)
    crop = timm.data.create_transform(224, is_training=True, scale=(0.2, 1), color_jitter=None)
    pictures = [Image.open(path).convert("RGB") for path in sorted(SAMPLES.glob("photographs/*"))]
    for picture in pictures:
        picture.thumbnail((640, 640))

    def batches(pictures, count):
        crops = torch.stack([crop(pictures[i % len(pictures)]) for i in range(count)])
        return [{"x": batch} for batch in crops.to(device).split(32)]

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)
    tests = {"agreement": pictures[1::2], "agreement, same photographs": pictures[::2]}
    scores = {name: agreement_with(model, batches(some, 1024)) for name, some in tests.items()}
    return model, batches(pictures[::2], 256), scores


def peers_scores(model, ratio, moments, scores):
    """Each peer's best over its settings, by the first score."""
    first, score = next(iter(scores.items()))
    best = min if first == "perplexity" else max
    has_embeddings = any(moment.ndim == 1 for moment in moments.values())
    whitenings = [{"moments": moments, "damping": damping} for damping in (1e-4, 0.01, 0.1, 1)]
    peers = {"truncated SVD": [{}], "whitened SVD": whitenings}
    for (name, settings), cut in product(peers.items(), [False, True][: 1 + has_embeddings]):
        models = filter(None, (by_svd(model, ratio, embeddings=cut, **each) for each in settings))
        if (found := best(models, key=score, default=None)) is not None:
            yield name + ", embeddings too" * cut, {n: each(found) for n, each in scores.items()}


@torch.no_grad()
def compressed(job, device, ratios, peers):
    model, batches, scores = job(device)
    cases, times = {"original": {name: score(model) for name, score in scores.items()}}, []
    moments = second_moments(model, batches) if peers else None
    one = {name: x[:1] for name, x in batches[0].items()}
    for ratio in ratios:
        ms, (smaller, _) = timed(partial(wf.nn.compress, model, ratio=ratio, data=batches))
        times.append(ms)
        cases[f"{ratio}×"] = {"ms": ms} | {name: score(smaller) for name, score in scores.items()}
        for name, batch in {"a batch": batches[0], "one sample": one}.items():
            calls = {"ms": partial(smaller, **batch), "original": partial(model, **batch)}
            cases[f"{ratio}×, forward, {name}"] = in_turn(calls, 3, 5)
        for name, found in peers_scores(model, ratio, moments, scores) if peers else ():
            cases[f"{ratio}×, {name}"] = found
    return Row(f"compress {job.__name__} on {device}", max(times), cases=cases)


GPU_WORKLOADS, CPU_WORKLOADS = {}, {}
for job in (gpt2, bert, resnet) if "WARPFIT_SAMPLES" in os.environ else ():
    name = f"compress-{job.__name__}"
    GPU_WORKLOADS[name] = partial(compressed, job, "cuda", (1.25, 1.5, 2, 3), peers=True)
    CPU_WORKLOADS[f"{name}-cpu"] = partial(compressed, job, "cpu", (2,), peers=False)
