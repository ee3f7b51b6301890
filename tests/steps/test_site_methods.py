"""One contract for every method that a site can run, and what sets `star` and `pmcd` apart."""

import shutil

import numpy as np
import pytest
import timm
from safetensors.torch import save_file
from scipy import ndimage

from medcss import Site
from medcss.kinds import SITE_METHODS
from medcss.phantom import patient
from medcss.training import cache
from tests.helpers import masks_of, new_site, overlap, write_separate

SMALL = "[plan]\nbatch = 6\npatch = 32\npixel_mm = 4\n"


@pytest.fixture(scope="module")
def sites(cohorts, tmp_path_factory):
    made = {}

    def get(method):
        if method not in made:
            made[method] = new_site(tmp_path_factory.mktemp(method) / "site", method, SMALL)
            made[method].add(cohorts["b"], "liver", iterations=100)
            made[method].add(cohorts["c"], "left_kidney", iterations=80 if method == "branch" else 250)
        return made[method]

    return get


@pytest.mark.parametrize("method", SITE_METHODS)
def test_it_learns_the_new_keeps_the_old_and_passes_the_audit(sites, cohorts, method):
    first, second = sites(method).evaluate(cohorts["test"]).dice_after_step.values()
    assert first["liver"] > 0.8 and second["left_kidney"] > 0.7
    assert second["liver"] > first["liver"] - 0.1
    assert sites(method).audit().passed


@pytest.mark.parametrize("method", ["branch", "star", "pmcd"])
def test_a_seed_repeats_exactly(cohorts, tmp_path, method):
    def weights(name, seed):
        site = new_site(tmp_path / name, method, SMALL)
        for structure in ("spine", "liver") if method != "branch" else ("spine",):
            site.add(cohorts["test"], structure, iterations=3, seed=seed)
        return site.store.steps[-1].read("weights")

    assert weights("first", 1) == weights("again", 1) != weights("other", 2)


@pytest.mark.parametrize("method", ["star", "pmcd"])
def test_a_shared_network_reports_agreement_and_learns_a_structure_once(medcss, sites, cohorts, method):
    path = sites(method).store.path
    assert sites(method).status().steps[1].agreement["liver"] > 0.8
    assert "Agreement with the old model (not accuracy)" in medcss("status", path).out
    assert "The site has: liver, left_kidney" in medcss("add", path, cohorts["a"], "--structures", "liver", code=1).err


@pytest.mark.parametrize("method", ["star", "pmcd"])
def test_removing_the_last_step_brings_back_the_network_before_it(sites, cohorts, tmp_path, method):
    site = Site.open(shutil.copytree(sites(method).store.path, tmp_path / "site"))
    before = site.evaluate(cohorts["test"]).dice_after_step[0]
    site.remove(1)
    assert site.evaluate(cohorts["test"]).dice_after_step == {0: before}


@pytest.mark.parametrize("method", ["branch", "pmcd"])
def test_a_structure_inside_another_keeps_both_whole(tmp_path, method):
    def with_tumour(seed):
        image, masks = patient(seed)
        tumour = ndimage.binary_erosion(masks["liver"], iterations=4)
        image.array[0][tumour] -= 150
        return image, {"liver": masks["liver"], "tumour": tumour}

    site = new_site(tmp_path / "site", method, SMALL)
    site.add(write_separate(tmp_path / "data", map(with_tumour, range(1, 4))), iterations=120)
    image, truth = with_tumour(0)
    result = site.segment(image)
    liver, tumour = (result.masks[name].full() for name in truth)
    assert overlap(liver, truth["liver"]) > 0.8 and overlap(tumour, truth["tumour"]) > 0.7
    assert liver[tumour].mean() > 0.95
    assert (result.label_map[tumour] == result.values["tumour"]).all()


@pytest.mark.parametrize("method", SITE_METHODS)
def test_a_structure_that_a_case_does_not_annotate_is_not_taught_as_background(tmp_path, method):
    cases = [patient(seed) for seed in range(1, 5)]
    cases = [
        (image, {n: masks[n] for n in ("spine", "liver")[: 1 + (k == 0)]}) for k, (image, masks) in enumerate(cases)
    ]
    site = new_site(tmp_path / "site", method, SMALL)
    site.add(write_separate(tmp_path / "data", cases), iterations=100)
    image, truth = patient(2)
    assert overlap(masks_of(site, image)["liver"], truth["liver"]) > 0.7


@pytest.mark.parametrize("method", ["branch", "star"])
def test_a_case_may_lack_a_structure_that_it_annotates(tmp_path, method):
    (image, masks), (other, _) = patient(1), patient(2)
    cases = [(image, {"stomach": masks["stomach"]}), (other, {"stomach": np.zeros(other.shape, bool)})]
    step = new_site(tmp_path / "site", method, SMALL).add(write_separate(tmp_path / "data", cases), iterations=2)
    assert step.patients == 2
    assert Site.open(tmp_path / "site").store.steps[0].record.structures[0].patients == 1


def test_a_cohort_that_outgrows_the_cache_is_read_again_in_turn(cohorts, tmp_path, monkeypatch):
    seen = []
    at_hand = cache.Mixture.at_hand
    monkeypatch.setattr(cache, "CACHE_BYTES", 1)
    monkeypatch.setattr(cache.Mixture, "at_hand", lambda self: seen.append(at_hand(self)) or seen[-1])
    new_site(tmp_path / "site", settings=SMALL).add(cohorts["c"], "spine", iterations=105)
    assert {len(scans) for scans in seen} == {1}
    assert len({scans[0].image.numpy().tobytes() for scans in seen}) == 3


@pytest.mark.parametrize("encoder", ["resnet50", "resnet101", "vit_small_patch14_dinov2"])
def test_other_encoders_train_from_a_local_file(cohorts, tmp_path, encoder):
    save_file(timm.create_model(encoder).state_dict(), tmp_path / "encoder.safetensors")
    settings = f'weights = "encoder.safetensors"\n[model]\nencoder = "{encoder}"\n[plan]\nbatch = 2\npixel_mm = 12\n'
    site = new_site(tmp_path / "site", settings=settings)
    site.add(cohorts["test"], "liver", iterations=2)
    assert np.shape(masks_of(site)["liver"]) == patient(0)[0].shape
    assert site.store.steps[0].record.model.encoder == encoder
    assert site.audit().passed
