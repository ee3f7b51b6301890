"""Keeping a GPU busy while it trains: fewer kernels, and no Python between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from medcss.methods.base import Method
from medcss.methods.batch import Batch
from medcss.models.encoder import Encoder
from medcss.training.distributed import Ranks

REHEARSALS = 3
"""Updates that run as usual first, while cuDNN picks its kernels and the optimiser makes its state."""
LARGE_ENCODER, LONG_RUN = 20_000_000, 200
"""With fewer parameters or iterations, compiling takes longer than it saves."""

Update = Callable[[Batch], None]


@contextmanager
def launcher(update: Update, method: Method, iterations: int | None) -> Iterator[Update]:
    """The quickest way to run `update` again and again. Under a deadline, no time is staked on a compiler."""
    if (device := method.task.hardware.device).type != "cuda":
        yield update
        return
    encoders = [network.encoder for network in (method.network, method.teacher) if network]
    large = sum(parameter.numel() for parameter in encoders[0].parameters()) >= LARGE_ENCODER
    training = method.config.training
    worth_compiling = training.compile and large and (iterations or 0) >= LONG_RUN
    alone = training.accumulate == Ranks.current().size == 1
    with torch.cuda.device(device), compiled(encoders) if worth_compiling else nullcontext():
        yield CudaGraphStep(update) if training.cuda_graph and method.recordable and alone else update


class CudaGraphStep:
    """An update that is recorded once as a CUDA graph, and from then on launched whole."""

    def __init__(self, update: Update) -> None:
        self.update, self.rehearsed = update, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.slot: Batch | None = None

    def __call__(self, batch: Batch) -> None:
        if self.rehearsed < REHEARSALS:
            self._rehearse(batch)
            return
        if self.slot is None:
            self.slot = Batch(*(tensor.clone() for tensor in batch))
            # Other threads go on pinning memory for the next batches.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.update(self.slot)
        for slot, tensor in zip(self.slot, batch, strict=True):
            slot.copy_(tensor)
        self.graph.replay()

    def _rehearse(self, batch: Batch) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.update(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        self.rehearsed += 1


@contextmanager
def compiled(encoders: Sequence[Encoder]) -> Iterator[None]:
    """Fuse each encoder's norms, activations and sums, for as long as all batches have one shape.

    Blocks are compiled one by one, so that equal ones share the work. With no compiler, torch warns and runs them as
    they are.
    """
    from torch._dynamo import config

    blocks = [block for encoder in encoders for block in encoder.blocks()]
    with config.patch(recompile_limit=256, accumulated_recompile_limit=1024, suppress_errors=True):
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward
