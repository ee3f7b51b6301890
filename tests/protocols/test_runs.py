"""Results, resuming and presets."""

import json
import shutil
from statistics import fmean

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from medcss.config import PRESETS
from medcss.errors import TrainingError
from medcss.methods.base import Task
from medcss.methods.registry import METHODS
from medcss.models.device import Hardware
from medcss.models.encoder import load_encoder
from medcss.models.network import Inputs, Network
from medcss.protocols.benchmark import Benchmark
from medcss.protocols.edges import follow_edges
from medcss.protocols.layouts import read_photos
from medcss.protocols.loader import Crops, Loader
from medcss.protocols.photos import PhotoStudy, confusion, overlaps
from medcss.protocols.settings import PAPERS, load_experiment

from .generated import write_ade

FILES = ("results.json", "results.md", "steps.png", "predictions.png")


def test_ade_runs_end_to_end(medcss, tiny, tmp_path):
    options = ("--protocol", "100-50", "--method", "moments", "--config", tiny, "-o", tmp_path / "out")
    printed = medcss("benchmark", "ade", write_ade(tmp_path / "ade"), *options).out
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    iou = {name: score["iou"] for name, score in results["per_class"].items()}
    assert results["miou"] == pytest.approx(
        {
            "old": fmean([iou["background"], iou["1"], iou["100"]]),
            "new": fmean([iou["101"], iou["150"]]),
            "all": fmean(iou.values()),
        }
    )
    assert results["miou"]["all"] > 60
    first = results["steps"][0]["per_class"]
    assert results["forgetting"] == pytest.approx(fmean(first[name]["iou"] - iou[name] for name in ("1", "100")))
    assert results["stored_bytes"] == {"weights": 0, "statistics": 4 * (96 * 97 // 2 + 96 * 151), "images": 0}
    for text in (printed, (tmp_path / "out" / "results.md").read_text()):
        assert "star (published, STAR paper)" in text
        assert "36.4" in text
    assert all(Image.open(tmp_path / "out" / name).width > 500 for name in FILES[2:])


def test_scans_run_end_to_end(medcss, scans, tiny, tmp_path):
    results = medcss(
        "benchmark", "medical", scans, "--protocol", "bone/vessel", "--config", tiny, "-o", tmp_path, "--json"
    ).json
    assert (results["method"], results["metric"], results["forgetting"]) == ("branch", "dice", 0)
    assert all((tmp_path / name).stat().st_size for name in FILES)


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("method", ["star", "dkd", "ssul", "branch", "moments"])
def test_an_interrupted_run_resumes_to_the_same_result(voc, tiny, tmp_path, method):
    def interrupt(activity, done):
        if activity == "Step 2":
            raise KeyboardInterrupt

    job = Benchmark("voc", voc, "18-1", method=method, config=tiny, iterations=8)
    with pytest.raises(KeyboardInterrupt):
        job.run(tmp_path / "a" / "run", interrupt)
    resumed, straight = job.run(tmp_path / "a" / "run"), job.run(tmp_path / "b" / "run")
    assert [step.reused for step in resumed.steps + straight.steps] == [True, True] + [False] * 4
    first, second = (load_file(next(tmp_path.glob(f"{side}/run/checkpoints/step2-*"))) for side in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert resumed.per_class == straight.per_class


@pytest.mark.usefixtures("no_pictures")
def test_a_first_step_is_shared_only_where_it_is_the_same(voc, tiny, tmp_path):
    def reused(name, protocol="18-1", method="mib", **options):
        job = Benchmark("voc", voc, protocol, method=method, config=tiny, iterations=2, **options)
        return job.run(tmp_path / name).steps[0].reused

    assert not reused("a")
    assert reused("b", protocol="18-2", method="plop")
    assert not reused("c", seed=1)
    assert not reused("d", setting="disjoint")


@pytest.mark.usefixtures("no_pictures")
def test_a_damaged_checkpoint_is_named(medcss, voc, tiny, tmp_path):
    output = tmp_path / "run"  # A run also looks into the folders beside its own.
    command = ("benchmark", "voc", voc, "--protocol", "offline", "--config", tiny, "--iterations", 1, "-o", output)
    medcss(*command)
    next(output.glob("checkpoints/*")).write_bytes(b"cut")
    assert "checkpoint is damaged" in medcss(*command, code=1).err


@pytest.mark.usefixtures("no_pictures")
def test_edited_results_are_kept_until_the_user_says_otherwise(medcss, voc, tiny, tmp_path):
    output = tmp_path / "run"  # A run also looks into the folders beside its own.
    command = ("benchmark", "voc", voc, "--protocol", "offline", "--config", tiny, "--iterations", 1, "-o", output)
    medcss(*command)
    (page := output / "results.md").write_text("my notes")
    assert "was changed" in medcss(*command, code=1).err and page.read_text() == "my notes"
    medcss(*command, "--overwrite")
    assert page.read_text().startswith("# voc")


def test_scores_leave_out_the_void_and_absent_classes():
    counts = confusion(torch.tensor([0, 0, 1, 1, 1, 255]), torch.tensor([0, 1, 1, 1, 2, 1]), 3)
    assert {name: (s.iou, round(s.dice)) for name, s in overlaps(counts, "abc").items()} == {
        "a": (50, 67),
        "b": (50, 67),
    }


def test_a_border_moves_to_the_photographs_edge():
    columns = torch.arange(40.0).expand(1, 1, 20, 40)
    refined = follow_edges(columns - 18.5, (columns >= 20).float(), rounds=8)
    assert torch.equal(refined > 0, columns >= 20)


def test_a_border_follows_a_change_of_hue_before_a_stronger_shadow():
    """The scores change sides on a stripe that differs from its left in hue, and from its right in brightness."""
    columns = torch.arange(40.0).expand(1, 1, 20, 40)
    hue = torch.tensor([1.0, 0, -1]).view(1, 3, 1, 1)
    guide = hue * (columns >= 20) + (columns >= 21)
    refined = follow_edges(torch.sign(20 - columns), guide, rounds=8)
    assert (refined[..., 20] < 0).all()


@pytest.mark.parametrize("augmentation", ["resized-crop", "scale-and-crop"])
def test_labels_stay_on_their_pixels_and_show_only_the_new_classes(voc, tiny, augmentation):
    experiment = load_experiment("voc", "star", "small", tiny, None, {"photos": {"augmentation": augmentation}})
    crops = Crops(read_photos("voc", voc, "training"), experiment.photos, (0, 0))
    batches = list(Loader(crops, range(1, 2), experiment, torch.device("cpu")).epoch())
    images, targets = (torch.cat([getattr(batch, part) for batch in batches]) for part in ("images", "targets"))
    red, labelled = (images[:, 0] > 0.8) & (images[:, 1] < -0.7), targets[:, 0] > 0
    assert len(images) == 14
    assert (red & labelled).sum() / (red | labelled).sum() > 0.85


@pytest.mark.parametrize("method", PAPERS)
def test_every_paper_preset_loads(method):
    voc, ade = (load_experiment(dataset, method, "paper", None, None, {}) for dataset in ("voc", "ade"))
    assert voc.model.encoder.startswith("resnet101")
    assert voc != ade


@pytest.mark.parametrize("dataset", ["voc", "ade"])
@pytest.mark.parametrize("paper", sorted(set(PAPERS.values())))
def test_a_papers_file_means_its_recipe_under_any_name(tmp_path, dataset, paper):
    file = shutil.copy(PRESETS / f"paper_{paper}.toml", tmp_path / "mine.toml")
    for method in (None, *(method for method in PAPERS if PAPERS[method] == paper)):
        named = Benchmark(dataset, tmp_path, "offline", method=method or paper, preset="paper").experiment
        assert Benchmark(dataset, tmp_path, "offline", method=method, config=file).experiment == named
        assert named.schedule.iterations is None and not named.frozen_encoder


@pytest.mark.parametrize(
    ("options", "expected"), [(("--preset", "small"), "Drop --preset"), (("--method", "branch"), "paper_star.toml")]
)
def test_a_papers_file_is_never_run_at_the_small_preset(medcss, voc, options, expected):
    command = ("benchmark", "voc", voc, "--protocol", "18-1", "--config", PRESETS / "paper_star.toml", "--dry-run")
    assert expected in medcss(*command, *options, code=1).err


@pytest.mark.parametrize(("options", "stream"), [((), "out"), (("--json",), "err")])
def test_a_run_prints_its_schedule_before_it_trains(medcss, voc, tmp_path, monkeypatch, options, stream):
    def fail(*arguments):
        raise TrainingError("stopped")

    monkeypatch.setattr(PhotoStudy, "learn", fail)
    command = ("benchmark", "voc", voc, "--protocol", "18-1", "--config", PRESETS / "paper_pmcd.toml", "-o", tmp_path)
    printed = getattr(medcss(*command, *options, code=1), stream)
    assert "pmcd at the paper preset; resnet101.tv_in1k; batches of 16 crops of 512 pixels" in printed
    assert ["2", "6", "50", "tvmonitor"] in [line.split() for line in printed.splitlines()]


def test_the_papers_score_a_step_only_on_images_with_a_seen_class(voc):
    for recipe, expected in (("paper", [6, 7, 7]), ("small", [7, 7, 7])):
        study = PhotoStudy("voc", voc, "18-1", load_experiment("voc", "star", recipe, None, None, {}), disjoint=False)
        assert [len(study.tested(step)) for step in range(3)] == expected


@pytest.mark.parametrize(
    ("method", "stride", "rates"), [("star", 16, [1e-4, 1e-3, 1e-3, 1e-2]), ("pmcd", 4, [1e-4] * 4)]
)
def test_a_paper_preset_builds_its_network(method, stride, rates):
    config = load_experiment("voc", method, "paper", None, None, {"device": "cpu"})
    network = Network(load_encoder(config.model, "random"), config.model, Inputs(3, (0, 1, 2), 1, (64, 64)))
    METHODS[method].grow(network, 1)
    learner = METHODS[method](network, Task(config, Hardware.of(config), ["new"], iter, ["old"]))
    assert [group["lr"] for group in learner.start_training()] == pytest.approx(rates)
    with torch.no_grad():
        assert network(torch.zeros(1, 3, 64, 64)).features.shape == (1, 256, 64 // stride, 64 // stride)
