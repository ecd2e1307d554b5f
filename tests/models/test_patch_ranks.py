"""Two gloo ranks on a CPU: DDP keeps the bits, and sharding is refused. Each rank runs this file."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from patched_models import checked_rollout, forward_logprobs, roll_out, same_bits, small_engine, tiny_stock
from tiny_models import random_prompts
from torch import distributed

import truewarp
from truewarp.errors import InputError

RANKS = 2


def test_two_ranks(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    commands = [[sys.executable, __file__, str(rank), str(tmp_path)] for rank in range(RANKS)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS))
    for name, initial in tiny_stock(dtype=torch.float32).state_dict().items():
        assert same_bits(first[name], second[name]) and not same_bits(first[name], initial), name


def train_with_ddp(rank):
    model = truewarp.patch(tiny_stock(dtype=torch.float32).train(), dtype=torch.bfloat16)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    engine, optimiser = small_engine(wrapped), torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [random_prompts([7 + other, 12], seed=other) for other in range(RANKS)]

    def backward(model, batch):
        model.zero_grad()
        torch.cat(forward_logprobs(model, batch)).mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    for _ in range(2):
        mean = sum(backward(copy.deepcopy(model), batch) for batch in batches) / RANKS
        assert same_bits(backward(wrapped, batches[rank]), mean)
        optimiser.step()
        with torch.no_grad():
            checked_rollout(engine, wrapped)
    return model.state_dict()


def refuse_sharding():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (RANKS,))
    for shard in (
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: fully_shard(model.model.layers[1], mesh=mesh) and model,
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        lambda model: parallelize_module(model, mesh, {"model.layers.1.mlp.up_proj": ColwiseParallel()}),
    ):
        with pytest.raises(InputError, match="is sharded"):
            truewarp.patch(shard(tiny_stock()))
        model = truewarp.patch(tiny_stock())
        engine = small_engine(model)
        sharded = shard(model)
        with pytest.raises(InputError, match="is sharded"):
            roll_out(engine)
        with pytest.raises(InputError, match="is sharded"):
            small_engine(sharded)
        with pytest.raises(InputError, match="is sharded"):
            sharded(torch.tensor([[5, 6]]))


def main(rank, folder):
    store = distributed.FileStore(str(folder / "store"), RANKS)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120)
    )
    torch.save(train_with_ddp(rank), folder / f"{rank}.pt")
    refuse_sharding()
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
