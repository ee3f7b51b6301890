import json
import math
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from medcss.errors import PolicyError
from medcss.memory.prototype import Prototype
from medcss.privacy.bundle import HEADER
from medcss.privacy.noise import PATIENT_NORM, add_noise, field_weights, noise_scale
from medcss.store.privacy_budget import DELTA

from .synthetic import contents, receive, site_with, step


@given(arrays(float, st.tuples(st.integers(1, 4), st.integers(1, 6)), elements=st.floats(-1e6, 1e6)))
def test_no_patient_exceeds_the_sensitivity(features):
    patient = Prototype.of(features).as_one_patient()
    assert np.linalg.norm(patient.sums * field_weights(patient.width)) <= PATIENT_NORM + 1e-9


@pytest.mark.parametrize(("epsilon", "structures"), [(0.01, 1), (1, 1), (8, 1), (8, 5), (100, 2)])
def test_the_scale_meets_the_gaussian_mechanisms_exact_privacy_curve(epsilon, structures):
    def delta(scale):
        ratio = PATIENT_NORM * math.sqrt(structures) / scale
        tail = math.erfc((ratio / 2 + epsilon / ratio) / math.sqrt(2)) / 2
        return NormalDist().cdf(ratio / 2 - epsilon / ratio) - math.exp(epsilon) * tail

    scale = noise_scale(epsilon, structures)
    assert delta(scale) <= DELTA < delta(scale * 0.75)


def test_every_number_gets_fresh_noise_of_that_scale():
    exact = Prototype(np.concatenate([[1000, 9000, 90_000, 500], np.ones(4000)]))
    first, second = add_noise({"a": exact, "b": exact}, 8).values()
    assert np.all(first.sums != exact.sums) and np.all(first.sums != second.sums)
    assert np.std((first.sums - exact.sums) * field_weights(2000)) == pytest.approx(noise_scale(8, 2), rel=0.1)


def test_a_public_bundle_holds_nothing_else_from_patients(site, bundle):
    site.export(bundle, public=True, epsilon=2)
    data = bundle.read_bytes()
    manifest, _ = json.JSONDecoder().raw_decode(data[HEADER.size + 8 :].decode("latin-1"))
    assert set(manifest) == {"sender", "steps"}
    for entry in manifest["steps"]:
        assert set(entry) == {"kind", "id", "method", "model", "encoder_hash", "budget", "size"}
        assert entry["budget"] == {"epsilon": 2, "delta": DELTA}
    assert b"moments.0" not in data
    assert not any(number.tobytes() in data for number in site.store.steps[0].statistics().prototypes["liver"].sums[:6])


def test_noise_is_drawn_once(medcss, site, bundle):
    medcss("export", site.store.path, "-o", bundle, "--public", "--epsilon", 4)
    first = bundle.read_bytes()
    assert "epsilon 4" in medcss("export", site.store.path, "-o", bundle, "--public").out
    assert bundle.read_bytes() == first
    assert (
        "already made public" in medcss("export", site.store.path, "-o", bundle, "--public", "--epsilon", 1, code=1).err
    )
    assert site.audit().budget.epsilon == 8


def test_erasing_a_step_does_not_give_its_budget_back(site, bundle):
    site.export(bundle, public=True, epsilon=1)
    site.remove(1)
    site.store.add_step(*step("spleen"))
    site.export(bundle, public=True, epsilon=1)
    assert site.audit().budget.epsilon == 3


@pytest.mark.parametrize("method", ["star", "pmcd"])
def test_it_is_refused_where_the_encoder_trained(tmp_path, bundle, method):
    with pytest.raises(PolicyError, match="trained the encoder"):
        site_with(tmp_path / "site", "liver", method=method).export(bundle, public=True)
    assert not bundle.exists()


@pytest.mark.parametrize("epsilon", ["0", "-1", "nan", "inf", "1e-300", "8.1"])
def test_a_bad_epsilon_is_refused(medcss, site, bundle, epsilon):
    assert "epsilon" in medcss("export", site.store.path, "-o", bundle, "--public", f"--epsilon={epsilon}", code=1).err


def test_epsilon_without_public_is_refused(medcss, site, bundle):
    assert "Add --public" in medcss("export", site.store.path, "-o", bundle, "--epsilon", 1, code=1).err


def test_exact_statistics_replace_their_noisy_copy_and_never_the_reverse(site, other, bundle, tmp_path):
    site.export(bundle)
    site.export(public := tmp_path / "public.medcss", public=True)
    receive(other, public)
    assert [s.public for s in other.store.steps] == [True, True] and other.store.values == {}
    assert list(other.store.steps[0].statistics().prototypes) == ["liver"] and other.audit().passed
    receive(other, bundle)
    assert [s.public for s in other.store.steps] == [False, False] and other.audit().passed
    before = contents(other.store.path)
    receive(other, public)
    assert contents(other.store.path) == before
