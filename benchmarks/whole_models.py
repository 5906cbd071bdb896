"""Times a training step of Hugging Face models under softfuse and under plain torch.compile. Needs transformers.

examples:
  whole_models.py gemma2 t5 --length 4096
  whole_models.py llama --layers 2 32 --compile-time
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

import softfuse
from softfuse.observe import measure

VOCABULARY, BATCH = 128, 2
OPTIONS: dict[str, dict[str, Any]] = {
    "gemma2": {"attn_logit_softcapping": 50.0, "sliding_window": 512},
    "gpt_oss": {"sliding_window": 128, "num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 256},
    "llama": {},
}
# The rival of these is the library's own SDPA path, compiled too.
AGAINST_SDPA = {"llama"}


def build(name: str, layers: int, attention: str, options: argparse.Namespace) -> nn.Module:
    heads, width = options.heads, options.heads * options.dim
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers, "head_dim": options.dim}
    sizes |= {"intermediate_size": width, "num_key_value_heads": heads // 2, "max_position_embeddings": options.length}
    if name == "t5":
        sizes = {"d_model": width, "d_kv": options.dim, "d_ff": width, "num_heads": heads, "num_layers": layers}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(name, use_cache=False, **sizes, **tokens, **OPTIONS[name])
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation=attention)
    return model.to(options.device, getattr(torch, options.dtype)).eval()  # which turns dropout off


def batch(name: str, options: argparse.Namespace) -> dict[str, Tensor]:
    """A fifth of the second row is padding."""
    mask = torch.ones(BATCH, options.length, dtype=torch.long, device=options.device)
    mask[1, -(options.length // 5) :] = 0
    given = {"input_ids": torch.randint_like(mask, 3, VOCABULARY) * mask, "attention_mask": mask}
    return given | {f"decoder_{key}": x.clone() for key, x in given.items() if name == "t5"}


def step(model: Any, given: dict[str, Tensor]) -> measure.Work:
    def work() -> object:
        hidden = model(**given).last_hidden_state
        return torch.autograd.grad(hidden, list(model.parameters()), hidden.detach(), allow_unused=True)

    return work


def race(name: str, layers: int, options: argparse.Namespace) -> str:
    torch.compiler.reset()
    given, attention = batch(name, options), "sdpa" if name in AGAINST_SDPA else "eager"
    works = {
        "ours": step(torch.compile(build(name, layers, "eager", options), backend="softfuse"), given),
        "rival": step(torch.compile(build(name, layers, attention, options)), given),
    }
    for work in works.values():
        work()
    laps = measure.race(works, options.device, options.rounds)
    ours, rival = (statistics.median(lap) * 1e3 for lap in laps.values())
    ratio = measure.paired_ratio(laps["rival"], laps["ours"])
    return f"{ours:.0f} ms; torch.compile with {attention} attention {rival:.0f} ms; speed-up {ratio:.2f}x"


def compile_time(name: str, layers: int, options: argparse.Namespace) -> str:
    """The first step with an empty cache, less that of Dynamo alone."""
    model, given, seconds = build(name, layers, "eager", options), batch(name, options), []
    for compiler in (lambda x: torch.compile(x, backend="eager"), softfuse.fuse):
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as os.environ["SOFTFUSE_CACHE_DIR"]:
            start = time.perf_counter()
            step(compiler(model), given)()
            seconds.append(time.perf_counter() - start)
    return f"Dynamo {seconds[0]:.1f} s, softfuse {seconds[1] - seconds[0]:.1f} s more"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(OPTIONS), help=f"of {', '.join(OPTIONS)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--layers", type=int, nargs="+", default=[2])
    for option, default in {"length": 4096, "heads": 4, "dim": 32, "rounds": 3}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--compile-time", action="store_true", help="time the first step instead")
    options = parser.parse_args()
    if unknown := set(options.names) - set(OPTIONS):
        parser.error(f"no model is named {', '.join(unknown)}")
    if options.compile_time:  # the first compilation of a process also pays for imports
        step(
            torch.compile(build(options.names[0], 1, "eager", options), backend="eager"),
            batch(options.names[0], options),
        )()
    for name in options.names:
        for layers in options.layers:
            report = compile_time if options.compile_time else race
            print(f"{name}, {layers} layers: {report(name, layers, options)}", flush=True)


if __name__ == "__main__":
    main()
