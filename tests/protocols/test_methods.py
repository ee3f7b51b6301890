"""One contract for every method, on photographs and on scans."""

import pytest
import torch
from safetensors.torch import load_file

from medcss.protocols.benchmark import Benchmark
from medcss.protocols.settings import ABLATIONS, NAMES

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def run(voc, tiny, runs):
    def run(method, ablation=None):
        job = Benchmark("voc", voc, "18-1", method=method, ablation=ablation, config=tiny)
        return job.run(runs / f"{method}-{ablation}")

    return run


@pytest.mark.parametrize("method", NAMES)
def test_it_learns_every_step(run, method):
    results = run(method)
    assert len(results.steps) == (1 if method == "joint" else 3)
    assert set(results.per_class) == {"background", "aeroplane", "bicycle", "train", "tvmonitor"}
    assert results.steps[0].miou.old > 60
    assert results.per_class["tvmonitor"].iou > 10
    assert bool(results.stored_bytes.images) == (method == "star-m")


@pytest.mark.parametrize("method", sorted(set(NAMES) - {"finetune", "lwf"}))
def test_it_keeps_what_fine_tuning_forgets(run, method):
    assert run("finetune").forgetting > 50
    assert run(method).miou.old > run("finetune").miou.old + 20


@pytest.mark.parametrize(("method", "ablation"), [(method, name) for method in ABLATIONS for name in ABLATIONS[method]])
def test_an_ablation_shares_the_first_step_and_changes_the_rest(run, runs, method, ablation):
    full, ablated = run(method), run(method, ablation)
    assert [step.reused for step in ablated.steps] == [True, False, False]
    assert ablated.steps[0].per_class == full.steps[0].per_class
    last = [next((runs / f"{method}-{name}" / "checkpoints").glob("step2-*")) for name in (None, ablation)]
    first, second = map(load_file, last)
    assert any(not torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("method", NAMES)
def test_it_runs_on_scans(scans, tiny, runs, monkeypatch, method):
    monkeypatch.setattr("medcss.protocols.medical.MedicalStudy.draw", lambda *arguments: None)
    results = Benchmark("medical", scans, "bone/vessel", method=method, config=tiny).run(runs / f"scans-{method}")
    assert list(results.per_class) == ["bone", "vessel"]
    assert results.steps[0].per_class["bone"].dice > 60
    assert results.dice.new == results.per_class["vessel"].dice > results.miou.new > 10
