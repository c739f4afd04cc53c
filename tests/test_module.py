import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moesaic
from helpers import assert_same_bits

DEEPSEEK = {"score": "sigmoid", "groups": 2, "top_groups": 1, "scale": 2.5, "selection_bias": True, "shared_experts": 2}


def step(layer, x, run=None):
    """One backward pass through the output and both losses. Returns every gradient."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y, stats = (run or layer)(x, True)
    (y.float().square().sum() + stats.balance_loss + stats.z_loss).backward()
    return [x.grad, *(parameter.grad for parameter in layer.parameters())]


def transformers_block(family):
    import transformers
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    sizes = {"hidden_size": 32, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    if family == "mixtral":
        return MixtralSparseMoeBlock(transformers.MixtralConfig(**sizes, intermediate_size=16, num_local_experts=8))
    routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    return DeepseekV3MoE(
        transformers.DeepseekV3Config(**sizes, **routing, moe_intermediate_size=16, n_shared_experts=2)
    )


@pytest.mark.parametrize(("family", "options"), [("mixtral", {}), ("deepseek", DEEPSEEK)])
def test_state_dict_loads_into_transformers(family, options):
    layer, block, x = moesaic.MoE(32, 16, 8, 2, **options), transformers_block(family), torch.randn(2, 9, 32)
    if options:
        layer.gate.e_score_correction_bias.uniform_(0, 0.1)
    block.load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer(x), block(x))
    for module in (layer, block):
        module(x).square().sum().backward()
    for name, parameter in layer.named_parameters():
        torch.testing.assert_close(parameter.grad, block.get_parameter(name).grad)


def test_losses():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    layer, x = moesaic.MoE(32, 16, 8, 2), 3 * torch.randn(2, 9, 32)
    y, stats = layer(x, return_stats=True)
    logits = x.flatten(0, 1) @ layer.gate.weight.T
    assert_same_bits(y, layer(x))
    torch.testing.assert_close(stats.balance_loss, load_balancing_loss_func((logits,), 8, 2))
    torch.testing.assert_close(stats.z_loss, logits.logsumexp(-1).square().mean())
    assert stats.counts.tolist() == logits.topk(2).indices.flatten().bincount(minlength=8).tolist()


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_bias_updates_even_out_the_counts(score):
    layer, x = moesaic.MoE(32, 8, 8, 2, selection_bias=True, score=score), torch.randn(400, 32) + 1
    before = layer(x, True)[1].counts
    for _ in range(100):
        y, stats = layer(x, True)
        layer.update_bias(stats.counts, 0.005)
    y.sum().backward()  # the bias may change before the backward pass
    assert stats.counts.max() < 130 < before.max()


def test_selection_bias_stays_in_fp32():
    layer = moesaic.MoE(32, 8, 4, 2, selection_bias=True)
    layer.gate.e_score_correction_bias.fill_(7.004)
    assert (layer.bfloat16().gate.e_score_correction_bias == torch.tensor(7.004)).all()


def test_zero_tokens(device):
    layer = moesaic.MoE(32, 16, 8, 2, expert_bias=True, activation="relu2", device=device, **DEEPSEEK)
    assert all((gradient == 0).all() for gradient in step(layer, torch.empty(0, 32, device=device)))


def test_autocast(device):
    layer, x = moesaic.MoE(64, 32, 4, 2, device=device).bfloat16(), torch.randn(20, 64, device=device).bfloat16()
    master = copy.deepcopy(layer).float()

    def run(x, return_stats):
        with torch.autocast(device.type, torch.bfloat16):
            return master(x, return_stats)

    for actual, expected in zip(step(master, x.float(), run), step(layer, x), strict=True):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() <= 2**-7 * expected.norm()


@pytest.mark.best_backend
@pytest.mark.compile  # checkpoint() imports the compiler
def test_activation_checkpointing(device):
    layer, x = moesaic.MoE(64, 32, 8, 2, device=device, **DEEPSEEK), torch.randn(20, 64, device=device)
    recomputed = step(layer, x, lambda *args: checkpoint(layer, *args, use_reentrant=False))
    for actual, expected in zip(recomputed, step(layer, x), strict=True):
        assert_same_bits(actual, expected)


def test_distributed_data_parallel(tmp_path):
    """Most experts get no token, and still none of them counts as an unused parameter."""
    layer, x = moesaic.MoE(32, 16, 8, 2), torch.randn(1, 32)
    expected = step(layer, x)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):
            torch.testing.assert_close(step(layer, x, wrapped), expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("changes", [{"top_k": 9}, {"groups": 3}, {"hidden": 0}, {"activation": "swish"}])
def test_bad_options_are_refused_at_once(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        moesaic.MoE(**{"hidden": 32, "intermediate": 16, "num_experts": 8, "top_k": 2} | changes)
