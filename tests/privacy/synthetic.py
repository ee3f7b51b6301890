"""Tiny steps with the form of real ones, and no training behind them."""

import secrets

import numpy as np

from medcss import Site
from medcss.config import Architecture
from medcss.memory.moments import Moments
from medcss.memory.prototype import Prototype
from medcss.memory.statistics import Statistics
from medcss.preprocessing.plan import Plan, Preprocessing
from medcss.site.importing import import_bundles
from medcss.store.schema import DecoderRecord, Leakage, StepRecord, Structure

ENCODER = "e" * 64
PLAN = Plan(
    view=Preprocessing(modality="CT", channels=1, slice_axis=2, slice_mm=3, pixel_mm=1), patch=(64, 64), batch=8
)


def patient(rng, width=8):
    return Prototype.of(rng.normal(1, 1, (5, width))).as_one_patient()


def step(*names, method="branch", patients=12, found=None, seed=0, sources=()):
    """The arguments of `Store.add_step`."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(20, 6))
    gram, targets = (features.T @ features)[np.triu_indices(6)], features.T @ rng.random((20, 2 * len(names)))
    cumulative = method in ("star", "pmcd")
    statistics = Statistics(
        {name: sum((patient(rng) for _ in range((found or patients) - 1)), patient(rng)) for name in names},
        () if cumulative else (Moments(names, gram, targets),),
        123_456_789.0 if cumulative else 0.0,
    )
    decoder = DecoderRecord(
        number=0, plan=PLAN, model=Architecture(), outputs=names, taught=names, patients=patients, sources=sources
    )
    record = StepRecord(
        id=secrets.token_hex(16),
        method=method,
        structures=tuple(Structure(name=name, patients=found or patients, single=True) for name in names),
        plan=PLAN,
        model=Architecture(),
        encoder_hash=ENCODER,
        patients=patients,
        held_out=2,
        held_out_joined=True,
        decoders=(decoder,) if method == "branch" else (),
        scan_bytes=730_000_000,
        seed=seed,
        iterations=10,
        seconds=1.5,
        dice=dict.fromkeys(names, 0.8125),
        leakage=(Leakage(target="prototypes", auc=0.81, low=0.62, high=0.93, members=10, others=2),),
    )
    weights = {
        "decoder.fuse.0.weight": rng.normal(size=(4, 2, 3, 3)).astype(np.float32),
        "decoder.fuse.1.num_batches_tracked": np.array(7),
        "heads.0.bias": rng.normal(size=len(names)).astype(np.float32),
    }
    return record, statistics, None if method == "moments" else weights


def site_with(path, *names, method="branch"):
    """A site with one step for each name."""
    site = Site.create(path, method=method)
    for seed, name in enumerate(names):
        site.store.add_step(*step(name, method=method, seed=seed))
    return site


def receive(site, *files, sender=None, encoder=ENCODER):
    return import_bundles(site.store, files, sender=sender, encoder_hash=lambda: encoder)


def contents(folder):
    """Every byte of a site, bar its empty lock."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def set_policy(site, text):
    (site.store.path / "policy.toml").write_text(text, encoding="utf-8")
