"""One MoE layer with its experts spread over the ranks, checked against the same layer on one device.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL if there is a GPU for every rank on this machine, and otherwise Gloo on the CPU.
"""

import datetime
import os

import torch
import torch.distributed as dist

import moesaic

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 512, 128, 45, 14


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=datetime.timedelta(seconds=60))
    ep = moesaic.ExpertParallel(EXPERTS)

    # Every rank makes all the experts, for the check below. A real model would load its own only.
    torch.manual_seed(0)
    w1 = (torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5).to(device, torch.bfloat16)
    w2 = (torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5).to(device, torch.bfloat16)
    local = list(ep.local_experts)

    # Each rank has its own tokens, and its own number of them.
    torch.manual_seed(1 + ep.rank)
    x = torch.randn(50 + 7 * ep.rank, HIDDEN).to(device, torch.bfloat16)
    weights, ids = moesaic.route(torch.randn(len(x), EXPERTS).to(device), TOP_K)

    y = ep.experts(x, w1[local], w2[local], weights, ids)

    # The same in three steps, with room for other work, such as a shared expert, while the tokens travel.
    pending = ep.dispatch_async(x, ids, weights)
    expected = moesaic.experts(x, w1, w2, weights, ids)
    arrived = pending.wait()
    results = moesaic.experts(arrived.rows, w1[local], w2[local], arrived.weights, arrived.ids)
    assert torch.equal(ep.combine(results, arrived.handle), y)

    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.01)
    load = ep.load(ids)
    if ep.rank == 0:
        print(f"The output on {ep.ranks} ranks ({device.type}) matches one device.")
        print(f"Rank 0 holds the experts {local[0]} to {local[-1]}, and sent {arrived.handle.sent} rows to the ranks.")
        print(f"The experts had {load.min()} to {load.max()} tokens each.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
