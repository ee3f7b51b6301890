"""Corrections improve the decoder that predicts, and unlabelled scans teach too."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from medcss import Site
from medcss.errors import DataError, SiteError
from medcss.phantom import patient
from medcss.steps import trainer
from medcss.steps.lineage import current_decoders
from tests.helpers import assert_same_masks, edited, masks_of, new_site, overlap, write_separate

KIDNEYS = ("right_kidney", "left_kidney")


def only(masks, *names):
    return {name: masks[name] for name in names}


@pytest.fixture(scope="module")
def corrected(taught, tmp_path_factory):
    """One scan says that the liver is drawn well inside its border here."""
    folder, (image, masks) = tmp_path_factory.mktemp("corrected"), patient(50)
    site = Site.open(shutil.copytree(taught.store.path, folder / "site"))
    liver = ndimage.binary_erosion(masks["liver"], iterations=2)
    step = site.add(write_separate(folder / "data", [(image, {"liver": liver})]), iterations=40)
    return site, step, image, liver


def test_one_corrected_scan_moves_the_mask_and_no_other_structure_changes(taught, corrected):
    site, step, image, liver = corrected
    before, after = masks_of(taught, image), masks_of(site, image)
    assert overlap(after["liver"], liver) > overlap(before["liver"], liver) + 0.01
    assert overlap(masks_of(site)["liver"], patient(0)[1]["liver"]) > 0.85
    assert_same_masks(only(before, *KIDNEYS), only(after, *KIDNEYS))
    assert (step.improved, step.patients, step.held_out, len(step.losses[0])) == (("liver",), 1, 0, 2)
    assert len(site.predictor().ensemble.members_after(3)) == 2 and site.audit().passed


def test_removing_the_correction_restores_the_masks_exactly(taught, corrected, tmp_path):
    site = Site.open(shutil.copytree(corrected[0].store.path, tmp_path / "site"))
    site.remove(2)
    assert_same_masks(masks_of(taught), masks_of(site))


def test_without_its_source_a_step_segments_as_if_that_had_never_been(corrected, tmp_path):
    site = Site.open(shutil.copytree(corrected[0].store.path, tmp_path / "site"))
    assert site.remove(0, cascade=True).decoders == (2,)
    (alone := Site.create(tmp_path / "alone", method="moments")).add(corrected[0].store.path.parent / "data")
    assert_same_masks(masks_of(alone), only(masks_of(site), "liver"))


def test_one_step_improves_several_decoders_and_learns_a_new_structure(medcss, site, tmp_path):
    image, masks = patient(51)
    data = write_separate(
        tmp_path / "data", [(image, only(masks, "liver", "left_kidney") | {"fat": image.array[0] > 400})]
    )
    before = masks_of(site)
    said = medcss("add", site.store.path, data, "--iterations", 2).out
    assert "learned fat and improved" in " ".join(said.split()) and "Not validated" in said
    assert_same_masks(only(before, "right_kidney"), only(masks_of(site), "right_kidney"))
    served = sorted((current.step.number, current.names) for current in current_decoders(site.store.steps))
    assert served == [(1, ("right_kidney",)), (2, ("fat",)), (2, ("left_kidney",)), (2, ("liver",))]
    assert site.remove(0, cascade=True).decoders == (2,)
    assert [decoder.taught for decoder in site.store.steps[-1].record.decoders] == [("fat",), ("left_kidney",)]
    assert site.audit().passed


def test_renaming_or_removing_a_structure_changes_no_other_mask(site):
    before = masks_of(site)
    site.rename("right_kidney", "Kidney_R")
    site.remove(structure="left_kidney")
    assert_same_masks({"liver": before["liver"], "Kidney_R": before["right_kidney"]}, masks_of(site))


def test_held_out_patients_are_scored_before_they_are_trained_on(cohorts, tmp_path, monkeypatch):
    at_hand, score = [], trainer.Trainer._score

    def watched(self, *given):
        at_hand.append(lambda: len(set(self.mixture.at_hand())))
        at_hand.append(at_hand[0]())
        score(self, *given)

    monkeypatch.setattr(trainer.Trainer, "_score", watched)
    step = (site := new_site(tmp_path / "site", settings="[plan]\npixel_mm = 8\n")).add(
        cohorts["b"], "liver", iterations=5
    )
    assert (at_hand[1], at_hand[0](), step.held_out, list(step.dice)) == (5, 6, 1, ["liver"])
    assert {file.patients for file in site.audit().files if "weights" in file.path} == {6}


def test_self_training_draws_on_the_unlabelled_scans_and_counts_them(site, cohorts, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "RELABELLED_AT", (0.5,))
    image, masks = patient(52)
    data = write_separate(tmp_path / "data", [(image, only(masks, "liver"))])
    plain = Site.open(shutil.copytree(site.store.path, tmp_path / "plain"))
    plain.add(data, iterations=4)
    assert site.add(data, unlabelled=cohorts["test"], iterations=4).unlabelled == 2
    own, other = (each.store.steps[-1].stored.hashes for each in (site, plain))
    assert own["statistics"] == other["statistics"] and own["weights"] != other["weights"]
    report = site.audit()
    assert report.passed and {file.path: file.patients for file in report.files}["steps/2-weights.safetensors"] == 14


def test_unlabelled_scans_of_another_kind_stop_the_add(site, cohorts, tmp_path):
    image, _ = patient(53)
    scans = write_separate(tmp_path / "scans", [(replace(image, array=np.abs(image.array) + 1), {})])
    with pytest.raises(DataError, match="not in Hounsfield units"):
        site.add(cohorts["c"], "liver", unlabelled=scans / "s0" / "ct.nii.gz", iterations=2)
    with pytest.raises(DataError, match="among the labelled ones"):
        site.add(cohorts["c"], "liver", unlabelled=cohorts["c"], iterations=2)
    with pytest.raises(SiteError, match="only from bundles"):
        site.add(unlabelled=cohorts["c"])


def test_self_training_owes_nothing_to_an_imported_step(site, cohorts, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "RELABELLED_AT", (0.5,))
    site.export(bundle := tmp_path / "site.medcss")
    data = write_separate(tmp_path / "data", [patient(54)])
    sites = [Site.create(tmp_path / name) for name in ("with", "without")]
    sites[0].import_bundles(bundle)
    for each in sites:
        each.add(
            data,
            "liver",
            unlabelled=cohorts["test"].parent / "images/phantom_000.nii.gz",
            iterations=4,
            trust_labels=True,
        )
    assert sites[0].store.steps[-1].stored.hashes == sites[1].store.steps[-1].stored.hashes


def test_each_bundle_is_distilled_apart_and_other_modalities_keep_their_moments(taught, cohorts, tmp_path, monkeypatch):
    site = Site.create(tmp_path / "site")
    for step in taught.store.steps:
        site.store.add_step(step.record.for_bundle(), step.statistics(), None)
    liver = taught.store.steps[0]
    view = liver.record.plan.view.model_copy(update={"modality": "MR", "hounsfield": ()})
    changes = {"id": "f" * 32, "plan": liver.record.plan.model_copy(update={"view": view})}
    site.store.add_step(liver.record.for_bundle().model_copy(update=changes), liver.statistics(), None)
    site.add(unlabelled=cohorts["test"], iterations=1)
    modalities = [member.preprocessing.modality for member in site.predictor().ensemble.members_after(4)]
    assert sorted(modalities) == ["CT", "CT", "MR"]
    assert {file.path: file.patients for file in site.audit().files}["steps/3-weights.safetensors"] == 11 + 2
    monkeypatch.setattr(trainer, "RELABELLED_AT", (0,))
    data = write_separate(tmp_path / "data", [patient(55)])
    scan = cohorts["test"].parent / "images/phantom_000.nii.gz"
    assert site.add(data, "liver", unlabelled=scan, iterations=1, trust_labels=True).improved == ("liver",)


def test_a_softmax_is_taught_again_beside_a_structure_that_overlaps_its_own(tmp_path):
    site, (image, masks) = new_site(tmp_path / "site", settings="[plan]\npixel_mm = 8\n"), patient(56)
    assert site.add(write_separate(tmp_path / "a", [patient(57)]), iterations=1).plan.exclusive
    labels = only(masks, *KIDNEYS) | {"kidneys": masks["left_kidney"] | masks["right_kidney"]}
    step = site.add(write_separate(tmp_path / "b", [(image, labels)]), iterations=1, trust_labels=True)
    assert sorted(step.improved) == sorted(KIDNEYS)


def test_scans_of_one_patient_do_not_show_that_a_structure_has_a_fixed_place(cohorts, tmp_path):
    def one_patient(listing):
        listing["training"] = [case | {"patient": "p"} for case in listing["training"][:5]]

    (site := new_site(tmp_path / "site", "moments", "[plan]\npixel_mm = 8\n")).add(
        edited(cohorts["b"], tmp_path, one_patient), "liver"
    )
    [liver] = site.store.steps[0].record.structures
    assert (liver.fixed_place, liver.log_volume) == (None, None)


@pytest.mark.parametrize("method", ["moments", "star", "pmcd"])
def test_only_a_branch_site_takes_unlabelled_scans(medcss, cohorts, tmp_path, method):
    site = Site.create(tmp_path / "site", method=method).store.path
    assert "Use a branch site" in medcss("add", site, cohorts["c"], "--unlabelled", cohorts["test"], code=1).err


def test_a_decoder_is_fitted_to_a_bundle_and_goes_with_it(medcss, site, cohorts, tmp_path):
    site.export(bundle := tmp_path / "site.medcss")
    (receiver := Site.create(tmp_path / "receiver")).import_bundles(bundle)
    step = medcss("add", receiver.store.path, "--unlabelled", cohorts["c"], "--iterations", 60, "--json").json
    assert (step["structures"], step["patients"], step["unlabelled"]) == (["liver"], 0, 3)
    assert overlap(masks_of(receiver)["liver"], patient(0)[1]["liver"]) > 0.85
    assert len(receiver.predictor().ensemble.members_after(2)) == 1 and receiver.audit().passed
    assert (
        "no step was learned here from labels"
        in medcss("export", receiver.store.path, "-o", tmp_path / "b", code=1).err
    )
    assert receiver.remove(0, cascade=True).steps == (0, 1) and not list((receiver.store.path / "steps").iterdir())
