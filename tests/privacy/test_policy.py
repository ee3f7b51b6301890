import pytest

from medcss.errors import ConfigError, PolicyError
from medcss.privacy.policy import Policy

from .synthetic import contents, receive, set_policy, site_with, step


def test_a_new_sites_file_states_the_defaults(site):
    assert Policy.read(site.store.path / "policy.toml") == Policy()


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("cohort", [{"patients": 10}, {"patients": 40, "found": 10}])
def test_a_small_cohort_stays_until_the_policy_allows_it(other, bundle, cohort, public):
    other.store.add_step(*step("liver", **cohort))
    with pytest.raises(PolicyError, match="only 10 patients"):
        other.export(bundle, public=public)
    assert not bundle.exists()
    set_policy(other, "min_patients = 10")
    assert len(other.export(bundle, public=public).steps) == 1


def test_a_small_step_does_not_leave_among_large_ones(medcss, site, other, bundle):
    site.store.add_step(*step("aorta", patients=3))
    assert "step 2 is not in the bundle" in medcss("export", site.store.path, "-o", bundle).err
    receive(other, bundle)
    assert list(other.store.values) == ["liver", "spleen"]


def test_a_small_star_step_holds_back_those_that_carry_its_prototypes(tmp_path, bundle):
    site = site_with(tmp_path / "site", "liver", method="star")
    site.store.add_step(*step("aorta", method="star", patients=3))
    site.store.add_step(*step("colon", method="star"))
    assert list(site.export(bundle).withheld) == [1, 2]


def test_recipients(become, site, bundle):
    bob, carol, alice = become("bob"), become("carol"), become("alice")
    set_policy(site, f'recipients = ["{bob}"]')
    for options in ({"recipient": carol}, {"public": True}):
        with pytest.raises(PolicyError, match="not among the recipients"):
            site.export(bundle, **options)
    assert [site.export(bundle, recipient=key).recipient for key in (bob, None)] == [bob, alice]
    set_policy(site, 'recipients = ["public"]')
    assert site.export(bundle, public=True).recipient is None


def test_senders(become, site, other, bundle):
    bob, alice = become("bob"), become("alice")
    site.export(bundle, recipient=bob)
    become("bob")
    set_policy(other, "senders = []")
    with pytest.raises(PolicyError, match="not among the senders"):
        receive(other, bundle, sender=alice)
    set_policy(other, f'senders = ["{alice}"]')
    assert len(receive(other, bundle).steps) == 2


@pytest.mark.parametrize("rule", ["max_epsilon = 0", "max_total_epsilon = 15"])
def test_a_refused_public_bundle_draws_no_noise(site, bundle, rule):
    set_policy(site, rule)
    before = contents(site.store.path)
    with pytest.raises(PolicyError, match=rule.split()[0]):
        site.export(bundle, public=True)
    assert contents(site.store.path) == before and not bundle.exists()


def test_a_misspelt_or_missing_policy_stops_exports(site, bundle):
    set_policy(site, "min_patient = 50")
    with pytest.raises(ConfigError, match="Did you mean 'min_patients'"):
        site.export(bundle)
    (site.store.path / "policy.toml").unlink()
    with pytest.raises(ConfigError, match=r"policy\.toml"):
        site.export(bundle)
