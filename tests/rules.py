"""The twelve routing rules of released models, as arguments of `route`."""

import torch

import moesaic
from helpers import to, widened
from moesaic import reference


def _rule(top_k, biased=False, **options):
    def make(tokens, experts):
        inputs = {"logits": 2 * torch.randn(tokens, experts), "top_k": top_k, **options}
        return inputs | ({"bias": torch.randn(experts) / 10} if biased else {})

    return make


def _hash(tokens, experts):
    return _rule(6, score="sqrt_softplus", scale=1.5)(tokens, experts) | {"ids": torch.randint(experts, (tokens, 6))}


def _expert_scale(tokens, experts):
    return _rule(8)(tokens, experts) | {"expert_scale": torch.rand(experts) + 0.5}


RULES = {
    "softmax_topk": _rule(4, renormalize=False),
    "topk_softmax": _rule(4),
    "softmax_group_max": _rule(6, renormalize=False, groups=8, top_groups=3, scale=16),
    "sigmoid_bias": _rule(8, True, score="sigmoid", eps=1e-6, scale=2.5),
    "sigmoid_bias_group": _rule(8, True, score="sigmoid", groups=8, top_groups=4, eps=1e-20, scale=2.5),
    "sqrtsoftplus_bias": _rule(6, True, score="sqrt_softplus", eps=1e-20, scale=1.5),
    "hash": _hash,
    "softmax_bias": _rule(6, True),
    "softmax_bias_identity": _rule(12, True, renormalize=False, scale=6),
    "topk_sigmoid_on_input": _rule(1, score="sigmoid", renormalize=False),
    "softmax_expert_scale": _expert_scale,
    "sparsemixer": _rule(2, score="sparsemixer", renormalize=False, jitter=0.1),
}


def check_route(device, inputs):
    weights, ids = moesaic.route(**to(device, inputs))
    expected_weights, expected_ids = reference.route(**widened(inputs))
    torch.testing.assert_close(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected_weights.float(), rtol=1e-5, atol=1e-30)
