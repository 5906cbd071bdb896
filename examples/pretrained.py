"""Pretrained GPT-2 and T5, unchanged, give the same loss, gradients and text with softfuse. Needs `transformers`."""

from __future__ import annotations

from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

import softfuse

MODELS = {"openai-community/gpt2": "AutoModelForCausalLM", "google-t5/t5-small": "AutoModelForSeq2SeqLM"}


class Outcome(NamedTuple):
    loss: torch.Tensor
    gradient: torch.Tensor
    tokens: list[int]


def load(name: str) -> tuple[Any, torch.Tensor]:
    import transformers

    model = getattr(transformers, MODELS[name]).from_pretrained(name, attn_implementation="eager").eval()
    text = " ".join(topics["exceptions"].split())
    return model, transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :256]


def outcome(model: Any, tokens: torch.Tensor) -> Outcome:
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    gradient = torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])
    generated = model.generate(tokens[:, :100], max_new_tokens=8, do_sample=False)
    return Outcome(loss.detach(), gradient, generated[0, -8:].tolist())


def compare(model: Any, tokens: torch.Tensor) -> tuple[Outcome, Outcome]:
    return outcome(model, tokens), outcome(softfuse.fuse(model, strict=True), tokens)


if __name__ == "__main__":
    for name in MODELS:
        eager, fused = compare(*load(name))
        gap = (fused.gradient - eager.gradient).norm() / eager.gradient.norm()
        same = "the same" if fused.tokens == eager.tokens else "other"
        print(f"{name}: loss {fused.loss:.5f} (eager {eager.loss:.5f}), gradients differ by {gap:.0e}, {same} tokens")
