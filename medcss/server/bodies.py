"""The bodies of requests and replies, in memory. Starlette's own form parser would spool them to a temporary file."""

import asyncio
import io
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request
from starlette.responses import Response

from medcss.server.errors import RequestError
from medcss.server.settings import MB

MAX_JSON_BYTES = MB
MAX_PARTS = 16
MAX_HEADER_BYTES = 1 << 14
"""Of all the parts of a form together."""
STALLED_SECONDS = 60

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class FormPart:
    content: bytes = field(repr=False)
    filename: str = field(repr=False)
    """As the client sent it, often its whole local path. Only its suffix is ever used."""


async def read_form(request: Request, limit: int) -> dict[str, FormPart]:
    """The parts of a multipart/form-data body of at most `limit` bytes, by name. An empty body has none."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    reader = None
    try:
        async for chunk in _chunks(request, limit):
            if kind != b"multipart/form-data" or not options.get(b"boundary"):
                raise ValueError("it has no boundary")
            reader = reader or FormReader(options[b"boundary"])
            reader.parser.write(chunk)
        if reader and not reader.complete:
            raise ValueError("it ends early")
    except ValueError as error:
        message = f"the body is no multipart/form-data that can be read ({error}). Send it again."
        raise RequestError(HTTPStatus.BAD_REQUEST, message) from None
    return reader.parts if reader else {}


async def read_body(request: Request) -> bytes:
    """A small body, such as JSON."""
    return b"".join([chunk async for chunk in _chunks(request, MAX_JSON_BYTES)])


def parse_params(model: type[Model], text: bytes) -> Model:
    """Check a client's JSON, in which keys that `model` does not know are ignored."""
    if len(text) > MAX_JSON_BYTES:
        raise _too_large(MAX_JSON_BYTES)
    try:
        return model.model_validate_json(text or b"{}")
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("params", *problem["loc"])))
        raise RequestError(HTTPStatus.BAD_REQUEST, f"{where}: {problem['msg']}. Correct it.") from None


def form_reply(params: str, filename: str, image: bytes) -> Response:
    """MONAI Label's reply to an inference: JSON as `params`, and a file as `image`."""
    boundary = secrets.token_hex(16)

    def part(disposition: str, kind: str) -> bytes:
        return f"--{boundary}\r\nContent-Disposition: form-data; {disposition}\r\nContent-Type: {kind}\r\n\r\n".encode()

    pieces = [
        part('name="params"', "application/json") + params.encode(),
        part(f'name="image"; filename="{filename}"', "application/octet-stream") + image,
        f"--{boundary}--\r\n".encode(),
    ]
    return Response(b"\r\n".join(pieces), media_type=f"multipart/form-data; boundary={boundary}")


class FormReader:
    """Collects the parts that `parser` finds in what is written to it. What is malformed raises ValueError."""

    def __init__(self, boundary: bytes) -> None:
        self.parts: dict[str, FormPart] = {}
        self.complete = False
        self._content, self._header = io.BytesIO(), bytearray()
        self._header_bytes, self._disposition = 0, b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_part_data": self._add_content,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header_bytes += end - start
        if self._header_bytes > MAX_HEADER_BYTES:
            raise ValueError("its headers are too long")
        self._header += data[start:end]

    def _end_header(self) -> None:
        name = b"content-disposition"
        if self._header.lower().startswith(name):
            self._disposition = bytes(self._header[len(name) :])
        self._header.clear()

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        self._content.write(memoryview(data)[start:end])

    def _end_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        name, filename = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        if name in self.parts:
            raise ValueError("two parts have one name, and a scan is one file")
        if len(self.parts) == MAX_PARTS:
            raise ValueError(f"it has more than {MAX_PARTS} parts")
        self.parts[name] = FormPart(self._content.getvalue(), filename)
        self._content, self._disposition = io.BytesIO(), b""

    def _end(self) -> None:
        self.complete = True


async def _chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    stream, received = request.stream(), 0
    try:
        while chunk := await asyncio.wait_for(anext(stream), STALLED_SECONDS):
            received += len(chunk)
            if received > limit:
                raise _too_large(limit)
            yield chunk
    except TimeoutError:
        message = f"the upload stalled for {STALLED_SECONDS} seconds. Send it again."
        raise RequestError(HTTPStatus.REQUEST_TIMEOUT, message) from None


def _too_large(limit: int) -> RequestError:
    remedy = "Send less" if limit == MAX_JSON_BYTES else "Compress or crop the scan, or raise the server's --upload"
    return RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the request is larger than {limit / MB:g} MB. {remedy}.")
