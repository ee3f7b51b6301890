"""Bad input gets one clear message before any training, and the site is unchanged."""

import numpy as np
import pytest
import torch

from medcss.inference import ensemble
from medcss.methods.branch import Branch
from medcss.phantom import patient
from medcss.steps import trainer
from tests.helpers import edited, new_site, snapshot
from tests.io.phantom import save


@pytest.fixture
def refused(medcss, site, monkeypatch):
    """Run `add`, and return its complaint."""

    def run(*arguments, trains=False):
        if not trains:
            monkeypatch.setattr(trainer, "train", lambda *_: pytest.fail("training began"))
        before = snapshot(site.store.path)
        message = medcss("add", site.store.path, *arguments, code=1).err
        assert snapshot(site.store.path) == before
        assert message.count("error:") == 1
        return message

    return run


def test_an_unknown_structure_is_answered_with_those_that_exist(refused, cohorts):
    message = refused(cohorts["c"], "--structures", "spleen")
    assert "spleen" in message and "stomach" in message


def test_the_same_patients_are_not_learned_twice(refused, cohorts):
    message = refused(cohorts["b"], "--structures", "Left Kidney")
    assert "already learned" in message and "liver, right_kidney, left_kidney" in message


def test_a_structure_without_a_voxel(refused, cohorts, tmp_path):
    datalist = edited(cohorts["c"], tmp_path, lambda listing: listing["labels"].update({"9": "gland"}))
    assert "'gland' has no labelled voxel" in refused(datalist, "--structures", "gland")


def test_every_bad_file_is_named_at_once(refused, cohorts, tmp_path):
    def spoil(listing):
        missing, truncated, mismatched = listing["training"]
        missing["image"] = str(tmp_path / "gone.nii.gz")
        (tmp_path / "cut.nii.gz").write_bytes((cohorts["c"].parent / truncated["image"]).read_bytes()[:5000])
        truncated["image"] = str(tmp_path / "cut.nii.gz")
        mismatched["label"] = str(save(tmp_path / "other.nii.gz", np.ones((9, 9, 9), np.uint8), np.eye(4)))

    message = refused(edited(cohorts["c"], tmp_path, spoil), "--structures", "spine")
    assert all(name in message for name in ("gone.nii.gz", "cut.nii.gz", "other.nii.gz"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--minutes", 0], "no budget"),
        (["--minutes", "nan"], "no budget"),
        (["--iterations", -3], "no budget"),
        (["--minutes", 1, "--iterations", 5], "Give one"),
        (["--minutes", 0.01], "too short"),
        (["--seed", -1], "--seed"),
    ],
)
def test_impossible_options(refused, cohorts, options, cause):
    assert cause in refused(cohorts["c"], "--structures", "spine", *options)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('method = "branch"', 'method = "star"', "step 0 is branch"),
        ('weights = "hub"', 'weights = "random"', "another encoder"),
        ('weights = "hub"', 'weights = "absent.safetensors"', "absent.safetensors"),
        ('device = "auto"', 'device = "cuda:99"', "cuda:99"),
        ("resnet18.a1_in1k", "lenet", "no timm ResNet or ViT"),
        ("warmup", "warmpu", "Did you mean 'warmup'?"),
    ],
)
def test_a_config_edited_wrongly(refused, site, cohorts, old, new, cause):
    config = site.store.path / "config.toml"
    config.write_text(config.read_text().replace(old, new))
    assert cause in refused(cohorts["c"], "--structures", "spine")


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (lambda loss: loss * torch.nan, "no longer finite"),
        (lambda loss: torch.empty(1 << 50), "out of memory"),
    ],
)
def test_failed_training_gives_advice_and_stores_nothing(refused, cohorts, monkeypatch, fault, advice):
    loss = Branch.loss
    monkeypatch.setattr(Branch, "loss", lambda self, batch: fault(loss(self, batch)))
    assert advice in refused(cohorts["c"], "--structures", "spine", "--iterations", 2, trains=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("[trainig]\nlr = 1", "Did you mean 'training'?"),
        ("[training]\nlr = -1", "training.lr"),
        ('method = "mib"', "branch, moments, star, pmcd"),
        ("[model]\nstages = 2", "more skips than there are stages"),
        ("lr: 1", "not valid TOML"),
    ],
)
def test_init_refuses_a_bad_config_and_makes_nothing(medcss, tmp_path, settings, cause):
    (tmp_path / "config.toml").write_text(settings)
    assert cause in medcss("init", tmp_path / "site", "--config", tmp_path / "config.toml", code=1).err
    assert not (tmp_path / "site").exists()


def test_a_config_as_windows_saves_it(medcss, tmp_path):
    (tmp_path / "config.toml").write_bytes(
        '\ufeffmethod = "star" \r\n[structures."Œsophage"]\r\ncolour = "#aa0000"\r\n'.encode()
    )
    assert medcss("init", tmp_path / "site", "--config", tmp_path / "config.toml", "--json").json["method"] == "star"
    assert "Œsophage" in (tmp_path / "site" / "config.toml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda ct: ct + 1200, "not in Hounsfield units"), (lambda ct: np.stack([ct, ct], -1), "the scan has 2")],
)
def test_a_scan_of_another_kind_never_gets_a_silent_mask(medcss, taught, tmp_path, change, cause):
    image, _ = patient(0)
    scan = save(tmp_path / "scan.nii.gz", change(image.array[0]), image.affine)
    assert cause in medcss("predict", taught.store.path, scan, "-o", tmp_path / "masks", code=1).err
    assert not list((tmp_path / "masks").glob("*.nii.gz"))


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_running_out_of_memory_fails_only_that_case(medcss, site, cohorts, tmp_path, monkeypatch, command, allocate):
    predict_after, sizes = ensemble.Ensemble.predict_after, iter([1 << 50, 1])
    monkeypatch.setattr(
        ensemble.Ensemble, "predict_after", lambda *given: (allocate(next(sizes)), predict_after(*given))[1]
    )
    done = medcss(command, site.store.path, cohorts["test"], "-o", tmp_path / "out", "--json", code=1).json
    assert list(done["failures"]) == ["phantom_000"] and "free memory" in done["failures"]["phantom_000"]
    assert {case.get("name") or case["case"] for case in done["cases"]} == {"phantom_001"}


def test_an_empty_site_says_so(medcss, cohorts, tmp_path):
    site = new_site(tmp_path / "site").store.path
    assert "no structure yet" in medcss("predict", site, cohorts["test"], "-o", tmp_path / "masks", code=1).err
    assert "no steps" in medcss("status", site).out
