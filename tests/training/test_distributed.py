"""Two gloo processes on loopback. Under torchrun this file is also what they run, once for all of the tests."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from medcss.cli.main import main
from safetensors.torch import load_file, save_file

from medcss import Site
from medcss.methods.base import Task
from medcss.methods.batch import Batch
from medcss.methods.finetune import FineTuning
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.benchmark import Benchmark
from medcss.protocols.photos import PhotoStudy
from medcss.protocols.settings import load_experiment
from medcss.store.tensors import encode_statistics
from medcss.training.distributed import Ranks
from medcss.training.loop import Duration, train
from tests.protocols.generated import TINY, write_scans, write_voc

SITE = 'weights = "random"\ndevice = "cpu"\n[plan]\nbatch = 4\npatch = 32\n[training]\nprecision = "fp32"\n'


def trained(folder, budget, *, accumulate=1):
    """Each rank starts from other weights, and takes its share of the same batches."""
    ranks, changes = Ranks.current(), {"training": {"accumulate": accumulate, "optimiser": "sgd"}}
    config = load_experiment("voc", "finetune", "small", folder / "tiny.toml", None, changes)
    torch.manual_seed(ranks.rank)
    network = Network(load_encoder(config.model, "random"), config.model, Inputs(3, (0, 1, 2), 1, (16, 16)))
    method = FineTuning(network, Task(config, Hardware.of(config), ["a"], iter))
    images = torch.randn(6, 2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    batches = [Batch(x, (x[:, :1] > 0).float(), torch.ones(2, 1, 1, 1), torch.ones(2, 1, 16, 16)) for x in images]
    return network, train(method, ranks.share(batches) * 1000, budget, lambda spent: None)


def work(folder):
    def medcss(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert not stop.value.code

    ranks = Ranks.current()
    save_file(trained(folder, Duration(3))[0].state_dict(), folder / f"weights{ranks.rank}")
    _, iterations = trained(folder, Duration(deadline=time.monotonic() + 0.5 + 5 * ranks.rank))
    (folder / f"said{ranks.rank}").write_text(json.dumps([iterations, ranks.gather("x" * ranks.rank)]))
    options = ("--config", folder / "tiny.toml", "--protocol")
    for method in ("moments", "star"):
        medcss("benchmark", "voc", folder / "voc", *options, "18-1", "--method", method, "-o", folder / method)
    medcss(
        "benchmark", "medical", folder / "scans", *options, "bone/vessel", "--method", "moments", "-o", folder / "ct"
    )
    medcss("add", folder / "site", folder / "scans" / "step0.json", "--structures", "bone", "--iterations", 30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_voc(folder / "voc")
    write_scans(folder / "scans")
    (folder / "tiny.toml").write_text('device = "cpu"' + TINY)
    (folder / "site.toml").write_text(SITE)
    Site.create(folder / "site", config=folder / "site.toml")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *launch, "-m", __name__, folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | loopback, check=True, timeout=240)
    return folder


def scores(path):
    return json.loads((path / "results.json").read_text())["per_class"]


def test_weights_stay_in_step_and_equal_those_of_one_process(folder):
    first, second = (load_file(folder / f"weights{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = dict(trained(folder, Duration(3), accumulate=2)[0].named_parameters())
    torch.testing.assert_close({name: first[name] for name in alone}, alone, rtol=0, atol=1e-5)


def test_ranks_stop_together_and_hear_each_other(folder):
    first, second = (json.loads((folder / f"said{rank}").read_text()) for rank in range(2))
    assert first == second
    assert first[1] == ["", "x"]


def test_sums_equal_those_of_one_process(folder, tmp_path):
    Benchmark("voc", folder / "voc", "18-1", method="moments", config=folder / "tiny.toml").run(tmp_path / "alone")
    two, one = (load_file(next(run.glob("checkpoints/step2-*"))) for run in (folder / "moments", tmp_path / "alone"))
    torch.testing.assert_close(two, one)
    assert scores(folder / "moments") == scores(tmp_path / "alone")


def test_no_image_is_scored_twice(folder):
    """Seven images do not divide between two ranks."""
    experiment = load_experiment("voc", "star", "small", folder / "tiny.toml", None, {})
    study = PhotoStudy("voc", folder / "voc", "18-1", experiment, disjoint=False)
    study.restore(2, load_file(next(folder.glob("star/checkpoints/step2-*"))))
    assert {name: score.model_dump() for name, score in study.score(2).items()} == scores(folder / "star")


def test_no_scan_is_scored_twice(folder, tmp_path):
    Benchmark("medical", folder / "scans", "bone/vessel", method="moments", config=folder / "tiny.toml").run(tmp_path)
    assert scores(folder / "ct") == scores(tmp_path)


def test_add_stores_one_step_with_the_statistics_of_one_process(folder, tmp_path):
    alone = Site.create(tmp_path / "site", config=folder / "site.toml")
    alone.add(folder / "scans" / "step0.json", "bone", iterations=1)
    (two,), (one,) = (site.store.steps for site in (Site.open(folder / "site"), alone))
    assert (two.record.patients, two.record.iterations) == (3, 30)
    assert encode_statistics(two.statistics()) == encode_statistics(one.statistics())
    assert Site.open(folder / "site").evaluate(folder / "scans" / "test.json").mean_dice > 0.5


@pytest.mark.parametrize("rank", [0, 2])
def test_every_rank_refuses_to_start_with_too_few_gpus(medcss, tmp_path, monkeypatch, rank):
    for name, value in {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "LOCAL_RANK": rank}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    error = medcss("benchmark", "voc", tmp_path, "--protocol", "18-1", "-o", tmp_path / "out", code=1).err
    assert "3 processes on a machine with 2 GPU(s)" in error


if __name__ == "__main__":
    work(Path(sys.argv[1]))
