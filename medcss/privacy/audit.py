"""The audit of a site or a bundle, from the bytes on disk. It changes nothing, and goes on past a fault."""

from pathlib import Path

from medcss.errors import BundleError, SiteError
from medcss.privacy.audit_site import SiteAuditor
from medcss.privacy.bundle import Envelope, Parcel, unpack, verify
from medcss.privacy.findings import Audit, Fault, FileFinding, Spending, StepFinding, checks_of
from medcss.privacy.inventory import PART_MEANINGS, inspect_sent, patients_behind
from medcss.privacy.keys import find_identity, parse_key
from medcss.store.index import INDEX, POLICY
from medcss.store.tensors import sha256

BUNDLE_CHECKS = ("signature", "tensors", "images", "identifiers")


def audit(path: Path | str, *, sender: str | None = None) -> Audit:
    """List and check everything that a site or a bundle holds, from the bytes on disk. It changes nothing.

    Args:
        path: A site's folder, or a bundle.
        sender: The public key that signed the bundle. By default, this user's.

    Returns:
        The checks, files, tensors and measured leakage. A fault fails a check, and raises nothing.

    Raises:
        SiteError: `path` is neither a site nor a bundle.

    Example:
        >>> from medcss import Site
        >>> site = Site.create("site")
        >>> report = audit("site")
        >>> report.passed, [file.path for file in report.files]
        (True, ['config.toml', 'policy.toml', 'site.json'])
    """
    path = Path(path)
    if path.is_file():
        return _audit_bundle(path, sender)
    if not (path / INDEX).exists() and not (path / POLICY).exists():
        raise SiteError(f"{path}: neither a medcss site nor a bundle. Check the path.")
    return SiteAuditor(path).run()


def _audit_bundle(file: Path, sender: str | None) -> Audit:
    envelope, parcels, faults = _open(file, sender)
    size, digest = file.stat().st_size, envelope.sha256 if envelope else None
    files = [FileFinding(file.name, "The bundle" if envelope else "Unverified", size, digest)]
    for number, parcel in enumerate(parcels):
        where = f"{file.name}, step {number}"
        sources = [other.record for other in parcels[:number] if parcel.record.kind.trains_encoder] + [parcel.record]
        tensors, found = inspect_sent(where, parcel.data, parcel.part, sources)
        faults += found
        meaning, patients = PART_MEANINGS[parcel.part].capitalize(), patients_behind(parcel.part, sources)
        files.append(FileFinding(where, meaning, len(parcel.data), sha256(parcel.data), patients, tensors))
    return Audit(
        subject="bundle",
        path=file,
        checks=checks_of(BUNDLE_CHECKS, faults, skipped=() if parcels else BUNDLE_CHECKS[1:]),
        steps=tuple(
            StepFinding.of(n, p.record, "in the bundle", p.budget, bool(p.budget)) for n, p in enumerate(parcels)
        ),
        files=tuple(files),
        budget=Spending.of({number: parcel.budget for number, parcel in enumerate(parcels) if parcel.budget}),
        stored_bytes=size,
        sender=envelope.sender if envelope else None,
        recipient=envelope.recipient if envelope else None,
    )


def _open(file: Path, sender: str | None) -> tuple[Envelope | None, tuple[Parcel, ...], list[Fault]]:
    """As much of the bundle as can be verified and read, and why no more."""
    identity = find_identity()
    own = [identity.public] if identity else []
    trusted = own if sender is None else [parse_key(sender, "--from")]
    envelope = None
    try:
        envelope = verify(file, trusted)
        return envelope, unpack(envelope, identity), []
    except BundleError as error:
        return envelope, (), [("tensors" if envelope else "signature", str(error))]
