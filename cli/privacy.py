"""Commands for keys, bundles, erasure and the audit."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import medcss

from .console import AsJson, Overwrite, SitePath, print_json, print_table, say

if TYPE_CHECKING:
    from medcss.privacy.findings import Audit

app = typer.Typer()

Sender = Annotated[
    str | None, typer.Option("--from", metavar="KEY", help="The sender's public key, as they gave it to you.")
]


@app.command()
def key(as_json: AsJson = False) -> None:
    """Print this user's public key, making it on first use."""
    from medcss.privacy.keys import key_file, own_identity

    public = own_identity().public
    if as_json:
        print_json({"key": public, "secret_file": key_file()})
    else:
        say(public)


@app.command()
def export(
    site: SitePath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")],
    recipient: Annotated[
        str | None, typer.Option("--for", metavar="KEY", help="Encrypt to this public key, not to your own.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Differentially private prototypes only, and so not encrypted.")
    ] = False,
    epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="Each step's privacy budget. Default: the policy's largest.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write the site's statistics to a signed bundle: no pixels, no weights."""
    from medcss.privacy.findings import human_size

    sent = medcss.Site.open(site).export(
        output, recipient=recipient, public=public, epsilon=epsilon, overwrite=overwrite
    )
    if as_json:
        return print_json(sent)
    rows = [(s.number, ", ".join(s.structures), f"noisy, {s.budget}" if s.budget else "exact") for s in sent.steps]
    print_table(f"Wrote {sent.file} ({human_size(sent.size)})", ("step", "structures", "statistics"), rows)
    reader = "your own key" if sent.recipient == sent.sender else sent.recipient
    say(f"Encrypted to {reader}." if reader else "Not encrypted: anyone can read it.")
    return say(f"Signed by {sent.sender}, which a receiver passes to --from.")


@app.command("import")
def import_(
    site: SitePath,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Bundles that `medcss export` wrote.")],
    sender: Sender = None,
    as_json: AsJson = False,
) -> None:
    """Add the steps of other sites' bundles."""
    received = medcss.Site.open(site).import_bundles(files, sender=sender)
    if as_json:
        return print_json(received)
    rows = [
        (s.file, s.number, ", ".join(s.structures), s.outcome + ("; noisy, so it cannot segment" if s.public else ""))
        for s in received.steps
    ]
    return print_table(f"Imported into {site}", ("bundle", "step", "structures", "outcome"), rows)


@app.command()
def audit(
    path: Annotated[Path, typer.Argument(metavar="SITE|FILE", help="A site's folder, or a bundle.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Also write a printable report.")
    ] = None,
    sender: Sender = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """List and check everything that a site or a bundle holds. Exits with 1 if a check fails."""
    from medcss.privacy.audit import audit as run_audit

    report = run_audit(path, sender=sender)
    if output:
        from medcss.privacy.report import write_report

        write_report(report, output, overwrite=overwrite)
    if as_json:
        print_json(report)
    else:
        _print_verdict(report)
        _print_exposure(report)
        _print_inventory(report)
        if output:
            say(f"Wrote {output}.")
    raise typer.Exit(0 if report.passed else 1)


def _print_inventory(report: "Audit") -> None:
    from medcss.privacy.findings import human_size

    for file in report.files:
        rows = [
            (t.name, t.meaning, list(t.shape), human_size(t.size), t.patients or "", t.sha256[:8]) for t in file.tensors
        ]
        if rows:
            print_table(file.path, ("tensor", "meaning", "shape", "size", "patients", "SHA-256"), rows)
    files = [(f.path, f.meaning, human_size(f.size), f.patients or "", (f.sha256 or "")[:8]) for f in report.files]
    print_table("Files", ("file", "meaning", "size", "patients", "SHA-256"), files)
    scans = f" The scans would take {human_size(report.scan_bytes)}." if report.scan_bytes else ""
    say(f"The {report.subject} takes {human_size(report.stored_bytes)}.{scans}\n")


def _print_exposure(report: "Audit") -> None:
    leakage = [
        (step.number, m.target, f"{m.auc:.2f}", f"{m.low:.2f} to {m.high:.2f}", m.members, m.others)
        for step in report.steps
        for m in step.leakage
    ]
    if leakage:
        header = ("step", "from", "AUC", "interval", "members", "others")
        print_table("Membership leakage (an AUC of 0.5 is chance)", header, leakage)
    exports = [
        (f"{e.time:%Y-%m-%d %H:%M}", ", ".join(str(step.number) for step in e.steps), e.transfer.recipient or "public")
        for e in report.ledger
        if e.action == "export" and e.transfer
    ]
    if exports:
        print_table("Exports", ("time (UTC)", "steps", "recipient"), exports)
    if report.budget.steps:
        say(
            f"Privacy budget, for a patient in every public step: epsilon {report.budget.epsilon:g}, "
            f"delta {report.budget.delta:g}.\n"
        )
    say("Not tested", style="bold")
    say("".join(f"  - {line}\n" for line in report.not_tested))


def _print_verdict(report: "Audit") -> None:
    marks = {True: ("pass", "green"), False: ("FAIL", "bold red"), None: ("not run", "yellow")}
    for check in report.checks:
        mark, style = marks[check.passed]
        say(f"{mark:8}{check.claim}", style=style)
        for problem in check.problems:
            say(f"{'':10}{problem}")
    say(
        f"\nThe {report.subject} {'passed the audit: no pixels stored' if report.passed else 'FAILED the audit'}.",
        style="bold",
    )
    for line in report.high_leakage:
        say(line, style="yellow")
    say(report.notice + "\n")
