"""Real processes on loopback, which form a process group once and then run one test after another."""

import datetime
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
# Imported once for all the ranks. Autograd imports the last one when it is first used.
_context.set_forkserver_preload(["moesaic", "pytest", "torch.fx.experimental.symbolic_shapes"])


class Ranks:
    """The processes start when first needed, and again after a failure, which leaves them out of step."""

    def __init__(self, device_type, count, folder):
        self.device_type, self.count, self.folder = device_type, count, folder
        self.pipes, self.processes = [], []

    def run(self, function, *arguments, dying=()):
        """Calls function(device, *arguments) on every rank, and fails as soon as any of them does."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        waiting = [pipe for rank, pipe in enumerate(self.pipes) if rank not in dying]
        try:
            while waiting:
                for pipe in multiprocessing.connection.wait(waiting):
                    waiting.remove(pipe)
                    failure = pipe.recv()
                    assert failure is None, failure
        except BaseException:
            self._stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _start(self):
        store = os.path.join(tempfile.mkdtemp(dir=self.folder), "store")
        for rank in range(self.count):
            ours, theirs = _context.Pipe()
            arguments = (theirs, self.device_type, rank, self.count, store)
            self.pipes.append(ours)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    def _stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.pipes, self.processes = [], []


def _serve(pipe, device_type, rank, count, store):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.set_num_threads(1)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills new memory with NaN
    device = torch.device("cpu")
    if device_type == "cuda":
        if torch.cuda.device_count() < count:  # ranks can share a GPU only if they seem to be on different hosts
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        store=dist.FileStore(store, count),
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
