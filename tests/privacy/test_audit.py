import hashlib
import re
import subprocess
import sys

import numpy as np
import pytest

from medcss import Site
from medcss.privacy.audit import audit
from medcss.store.tensors import decode_tensors, encode_tensors

from .synthetic import contents, set_policy, site_with, step

SLICE = np.hypot(*np.mgrid[-32:32, -32:32]).astype(np.float32)


def failures(path, **options):
    report = audit(path, **options)
    assert not report.passed
    return {check.name: " | ".join(check.problems) for check in report.checks if check.problems}


def rewrite_ledger(site, change):
    """As someone would who also knows how to renew the hash of site.json."""
    index = site.store.index
    (site.store.path / "site.json").write_text(index.model_copy(update={"ledger": change(index.ledger)}).as_text())


@pytest.mark.parametrize("method", ["branch", "moments", "star", "pmcd"])
def test_a_clean_site_and_its_bundle_pass_and_stay_unchanged(medcss, tmp_path, bundle, method):
    site = site_with(tmp_path / "site", "liver", "PTV 5.4", method=method)
    site.export(bundle)
    before = contents(tmp_path)
    for path in (site.store.path, bundle):
        assert "passed the audit" in medcss("audit", path).out
    assert contents(tmp_path) == before


def test_an_encoders_path_and_a_code_are_no_identifiers(tmp_path):
    (tmp_path / "c.toml").write_text(
        'weights = "2024-01-31/r18.safetensors"\nstructures.a.code = {value = "20110102", meaning = "A"}'
    )
    assert Site.create(tmp_path / "site", config=tmp_path / "c.toml").audit().passed


def test_every_file_and_tensor_is_listed_with_its_patients(medcss, other):
    other.store.add_step(*step("liver", patients=20, found=15))
    report = medcss("audit", other.store.path, "--json").json
    hashes = {file["path"]: file["sha256"] for file in report["files"] if file["path"] != ".lock"}
    assert hashes == {name: hashlib.sha256(data).hexdigest() for name, data in contents(other.store.path).items()}
    assert {tensor["name"]: tensor["patients"] for file in report["files"] for tensor in file["tensors"]} == {
        "background": 0,
        "prototypes.0": 15,
        "moments.0.gram": 20,
        "moments.0.targets": 20,
        "decoder.fuse.0.weight": 20,
        "decoder.fuse.1.num_batches_tracked": 20,
        "heads.0.bias": 20,
    }
    assert report["steps"][0]["leakage"][0]["auc"] == 0.81
    assert "step 0 from its moments, weights" in report["not_tested"][0]


@pytest.mark.parametrize(
    ("name", "data", "checks"),
    [
        ("notes.txt", b"hello", {"files"}),
        (".lock", b"hello", {"files"}),
        ("steps/deep/.cache", bytes(128) + b"DICM", {"files", "images"}),
        ("case_07.nii.gz", b"\x1f\x8b", {"files", "images", "identifiers"}),
        ("steps/7-weights.safetensors", encode_tensors({"x": SLICE}), {"files", "tensors", "images"}),
        ("steps/0-weights.safetensors", b"", {"hashes", "tensors"}),
        ("config.toml", b"# for Doe^Jane", {"identifiers"}),
        ("config.toml", b'structures.GTV.aliases = ["GTV Smith 1234567"]', {"identifiers"}),
        ("config.toml", b"mehtod = 1", {"policy"}),
        ("policy.toml", b"# 1.2.840.113619.2.55.3", {"identifiers"}),
        ("policy.toml", b"\xff", {"policy"}),
        ("site.json", b"{", {"hashes", "files", "tensors"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_file_fails(medcss, site, name, data, checks, tmp_path):
    (site.store.path / name).parent.mkdir(exist_ok=True)
    (site.store.path / name).write_bytes(data)
    assert set(failures(site.store.path)) == checks
    assert name in medcss("audit", site.store.path, "-o", tmp_path / "report.html", code=1).out
    assert "checks failed" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_file_in_place_of_the_steps_folder_fails(other):
    (other.store.path / "steps").write_text("hidden")
    assert failures(other.store.path) == {"files": "steps: unknown file"}


def test_a_link_is_reported_and_not_followed(site, tmp_path):
    (site.store.path / "up").symlink_to(tmp_path, target_is_directory=True)
    assert failures(site.store.path) == {"files": "up: a folder, link or device that medcss did not make"}


def test_a_missing_file_fails(site):
    (site.store.path / "steps" / "1-statistics.safetensors").unlink()
    assert failures(site.store.path) == {"hashes": "steps/1-statistics.safetensors: missing"}


def test_a_tensor_among_the_statistics_is_named(site):
    file = site.store.path / "steps" / "0-statistics.safetensors"
    tensors, metadata = decode_tensors(file.read_bytes())
    file.write_bytes(encode_tensors(tensors | {"extra": np.ones(3)}, metadata))
    assert "unknown tensor 'extra'" in failures(site.store.path)["tensors"]


@pytest.mark.parametrize(
    ("name", "array", "check"),
    [
        ("decoder.cache", SLICE, "images"),
        ("decoder.cache", np.zeros((1, 1, 20, 20), np.float32), "tensors"),
        ("decoder.cache", np.zeros((8, 8), np.int16), "tensors"),
        ("encoder.conv.weight", np.zeros(4, np.float32), "tensors"),
        ("cache", np.zeros(4, np.float32), "tensors"),
    ],
)
def test_a_tensor_that_is_no_weight_fails_even_with_a_good_hash(other, name, array, check):
    record, statistics, weights = step("liver")
    noise = np.random.default_rng(0).normal(size=(64, 64, 3, 3))
    other.store.add_step(record, statistics, weights | {name: array, "decoder.0.1.2.3.4.5.weight": noise})
    assert list(failures(other.store.path)) == [check]
    assert failures(other.store.path)[check].count("tensor '") == 1


def test_an_entry_cut_from_the_ledger_breaks_the_chain(site, bundle):
    site.export(bundle)
    site.remove(0)
    rewrite_ledger(site, lambda ledger: ledger[:2] + ledger[3:])
    assert failures(site.store.path) == {"ledger": "entry 3 does not follow from the one before it"}


def test_a_step_missing_from_the_ledger_fails(site):
    rewrite_ledger(site, lambda ledger: ledger[:-1])
    assert failures(site.store.path) == {"ledger": "the ledger and the site disagree about step 1"}


@pytest.mark.parametrize("rule", ["min_patients = 13", "max_epsilon = 1", "recipients = []", "max_total_epsilon = 9"])
def test_an_export_against_the_policy_fails_unless_it_predates_it(site, bundle, rule):
    site.export(bundle, public=True)
    set_policy(site, rule)
    assert rule.split()[0] in failures(site.store.path)["policy"]
    set_policy(site, f"{rule}\nsince = 2999-01-01")
    assert site.audit().passed


def test_a_bundle_passes_only_with_a_trusted_key_and_read_contents(become, site, bundle):
    bob, alice = become("bob"), become("alice")
    site.export(bundle, recipient=bob)
    assert [check.passed for check in audit(bundle).checks] == [True, False, None, None]
    become("bob")
    assert list(failures(bundle)) == ["signature"]
    assert audit(bundle, sender=alice).passed


def test_the_report_is_self_contained_and_keeps_text_as_text(medcss, other, bundle, tmp_path):
    other.store.add_step(*step("<script>\x1b[2J[bold]"))
    set_policy(other, '[processing]\ncontroller = "<b>St. Anne</b> {{ 7 * 7 }}"')
    other.export(bundle, public=True)
    for path in (bundle, other.store.path):
        assert "<script>\\x1b[2J[bold]" in medcss("audit", path, "-o", tmp_path / "report.html").out
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert "&lt;script&gt;" in page and not re.search(r"<script|src=|href=|url\(|anonym", page)
    assert "&lt;b&gt;St. Anne&lt;/b&gt; {{ 7 * 7 }}" in page


def test_the_report_cannot_replace_what_it_describes(medcss, site, bundle):
    site.export(bundle)
    for path, output in ((site.store.path, site.store.path / "r.html"), (bundle, bundle), (site.store.path, bundle)):
        medcss("audit", path, "-o", output, code=1)
    assert site.audit().passed and audit(bundle).passed


def test_the_audit_imports_nothing_heavy(site):
    code = "import sys, medcss; assert medcss.Site.open(sys.argv[1]).audit().passed; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, site.store.path], capture_output=True, text=True, check=True)
    assert not {"torch", "scipy", "opendp", "jinja2", "pyrage"} & set(modules.stdout.split())
