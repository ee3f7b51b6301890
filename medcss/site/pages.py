"""Reports as self-contained web pages. They have no script, and load nothing."""

import base64
import io
from importlib.metadata import version
from pathlib import Path

from medcss.errors import ConfigError
from medcss.io.atomic import atomic_path

MAX_PICTURE_PIXELS = (1500, 900)
JPEG_QUALITY = 82


def require_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{path}: the report is a web page. End its name in .html, and print it for a PDF.")


def write_page(path: Path, template: str, **content: object) -> None:
    """`template` is a file beside this one. All text in `content` is escaped."""
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["embedded"] = _embedded
    page = environment.get_template(template).render(version=version("medcss"), **content)
    with atomic_path(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")  # a file name may be no Unicode


def _embedded(png: bytes) -> str:
    """A picture as a URL that holds it. As a JPEG it takes a fraction of the room."""
    from PIL import Image

    picture, jpeg = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    picture.thumbnail(MAX_PICTURE_PIXELS)
    picture.save(jpeg, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
