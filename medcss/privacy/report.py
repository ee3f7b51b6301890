"""An audit as one self-contained, printable HTML page."""

from pathlib import Path

from medcss.errors import ConfigError
from medcss.io.atomic import atomic_path
from medcss.io.outputs.folder import OutputFile, origin_from
from medcss.privacy.findings import Audit, human_size
from medcss.privacy.policy import Processing

TEMPLATE = Path(__file__).with_name("report.html")


def render(audit: Audit) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["size"] = human_size
    processing = audit.policy.processing if audit.policy else Processing()
    record = {field.title: getattr(processing, name) for name, field in Processing.model_fields.items()}
    template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    return template.render(audit=audit, name=audit.path.resolve().name, processing=record)


def write_report(audit: Audit, file: Path, *, overwrite: bool = False) -> None:
    """`overwrite` allows replacing a file that medcss did not write, or that was changed since."""
    if file.resolve().is_relative_to(audit.path.resolve()):
        raise ConfigError(f"{file}: the report would change the {audit.subject} that it describes. Write it elsewhere.")
    if file.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{file}: the report is a web page. End its name in .html, and print it for a PDF.")
    origin = origin_from("audit report", audit.path, (step.id for step in audit.steps))
    with OutputFile(file, origin, overwrite=overwrite).writing(), atomic_path(file) as draft:
        draft.write_text(render(audit), encoding="utf-8", errors="backslashreplace")  # a file name may be no Unicode
