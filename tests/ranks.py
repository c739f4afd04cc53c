"""Real processes on loopback, which form a process group once and then run one test after another."""

import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
# Imported once for all the ranks. Autograd imports the last one when it is first used.
_context.set_forkserver_preload(["moesaic", "pytest", "torch.fx.experimental.symbolic_shapes"])


class Ranks:
    def __init__(self, device_type, count, folder):
        self.pipes, theirs = zip(*(_context.Pipe() for _ in range(count)), strict=True)
        self.processes = [
            _context.Process(target=_serve, args=(pipe, device_type, rank, count, folder), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self.processes, theirs, strict=True):
            process.start()
            pipe.close()

    def run(self, function, *arguments, dying=()):
        """Calls function(device, *arguments) on every rank, and fails if any of them does."""
        for pipe in self.pipes:
            pipe.send((function, arguments))
        failures = [pipe.recv() for rank, pipe in enumerate(self.pipes) if rank not in dying]
        assert not any(failures), "\n".join(filter(None, failures))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(pipe, device_type, rank, count, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.set_num_threads(1)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills new memory with NaN
    device = torch.device("cpu")
    if device_type == "cuda":
        if torch.cuda.device_count() < count:
            os.environ["NCCL_HOSTID"] = (
                f"rank{rank}"  # ranks can share a GPU only if they seem to be on different hosts
            )
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        store=dist.FileStore(str(folder / "store"), count),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=60),
    )
    while True:
        function, arguments = pipe.recv()
        try:
            function(device, *arguments)
            pipe.send(None)
        except BaseException:  # pytest's failures are no Exception
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
