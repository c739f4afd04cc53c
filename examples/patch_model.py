"""Compares a pretrained model's logits and perplexity before and after `moesaic.patch`.

    python examples/patch_model.py [MODEL]

The default model is a download of 2.7 GB. The text is a page of Python's own manual.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moesaic

TOKENS = 512


@torch.no_grad()
def main(name: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(topics["execmodel"].split())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS].to(device)
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
        results[f"{dtype}, unpatched"] = model(ids, labels=ids)
        report = moesaic.patch(model)
        results[f"{dtype}, patched"] = model(ids, labels=ids)
    print(report)

    exact = results["torch.float32, unpatched"].logits
    for label, result in results.items():
        errors = (result.logits - exact).norm(dim=-1) / exact.norm(dim=-1)
        print(f"{label:26} perplexity {result.loss.exp():.4f}, median error of a token's logits {errors.median():.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
