"""MONAI Label's REST protocol: the calls that its plug-in for Slicer makes."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Mapping
from http import HTTPStatus
from typing import Annotated, Literal, TypeVar
from urllib.parse import parse_qs

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from medcss.server.bodies import FormPart, Model, form_reply, parse_params, read_body, read_form
from medcss.server.datastore import ScanKey
from medcss.server.errors import RequestError
from medcss.server.gate import Gate, own_hosts, require_token
from medcss.server.inference import MaskSuffix
from medcss.server.info import MODEL, Json, describe_datastore, describe_scan, describe_server
from medcss.server.messages import TrainOptions
from medcss.server.service import LabelService
from medcss.server.settings import MB
from medcss.server.training import TrainingRun, TrainingStatus
from medcss.server.uploads import MemoryFile

UPLOADS_AT_ONCE = 8
"""Further ones wait unread, which bounds the memory that requests take."""
MAX_ID_LENGTH = 256
MAX_SEGMENTS = 1000

Result = TypeVar("Result")
router = APIRouter()


def make_app(service: LabelService) -> FastAPI:
    """The ASGI application. It has no pages of documentation, which would load scripts from the internet."""
    no_telemetry = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(openapi_url=None, telemetry=no_telemetry)  # type: ignore[arg-type]
    app.state.service, app.state.uploads = service, asyncio.Semaphore(UPLOADS_AT_ONCE)
    app.include_router(router)
    app.add_middleware(Gate, token=service.settings.token, hosts=own_hosts(service.settings))
    return app


async def _service(request: Request) -> LabelService:
    return request.app.state.service


async def _form(request: Request) -> AsyncIterator[Mapping[str, FormPart]]:
    async with request.app.state.uploads:
        yield await read_form(request, round(request.app.state.service.settings.upload_mb * MB))


Service = Annotated[LabelService, Depends(_service)]
Form = Annotated[Mapping[str, FormPart], Depends(_form)]
Id = Annotated[str, Query(max_length=MAX_ID_LENGTH)]


class ClientParams(BaseModel):
    client_id: Annotated[str, Field(max_length=MAX_ID_LENGTH)] | None = None

    def key(self, request: Request, image: str) -> ScanKey:
        return ScanKey(image, (request.client.host if request.client else "", self.client_id))


class InferParams(ClientParams):
    result_extension: MaskSuffix = ".nii.gz"


class LabelInfo(BaseModel):
    name: str


class LabelParams(ClientParams):
    label_info: Annotated[list[LabelInfo], Field(max_length=MAX_SEGMENTS)] | None = None


@router.get("/auth/")
async def is_token_needed(service: Service) -> Json:
    return {"enabled": service.settings.token is not None}


@router.post("/auth/token")
async def log_in(request: Request, service: Service) -> Json:
    """Slicer asks for a user name and a password. The name is ignored, and the password is the token."""
    if service.settings.token is None:
        raise RequestError(HTTPStatus.NOT_FOUND, "this server has no token. Use it without logging in.")
    fields = parse_qs((await read_body(request)).decode(errors="replace"))
    require_token(fields.get("password", [""])[0], service.settings.token)
    return {"access_token": service.settings.token, "token_type": "Bearer"}


@router.get("/auth/token/valid")
async def is_token_valid() -> Json:
    return {"valid": True}  # The gate refuses any other.


@router.get("/info/")
async def info(service: Service) -> Json:
    return describe_server(service)


@router.put("/session/")
async def create_session(service: Service, form: Form) -> Json:
    session_id = secrets.token_hex(16)
    await service.hold(ScanKey(session_id), _file(form, "files", "the scan"))
    return {"session_id": session_id}


@router.get("/session/{session_id}")
async def get_session(session_id: str, service: Service) -> Json:
    """On an empty reply Slicer sends the scan again, and on a 404 it gives up."""
    return {"session_id": session_id} if service.datastore.find(ScanKey(session_id)) else {}


@router.delete("/session/{session_id}")
async def remove_session(session_id: str, service: Service) -> Json:
    service.datastore.forget(ScanKey(session_id))
    return {}


@router.put("/datastore/")
async def upload_image(request: Request, image: Id, service: Service, form: Form) -> Json:
    scan = await service.hold(_params(ClientParams, form).key(request, image), _file(form, "file", "the scan"))
    return {"image": image, "scan": scan.number}


@router.get("/datastore/")
async def list_images(service: Service) -> Json:
    scans = [describe_scan(scan) for scan in service.datastore.scans if not scan.is_spare]
    return describe_datastore(service.datastore) | {"scans": scans}


@router.delete("/datastore/")
async def remove_image(scan: int, service: Service) -> Json:
    service.datastore.remove(scan)
    return describe_datastore(service.datastore)


@router.put("/datastore/label")
async def submit_label(request: Request, image: Id, service: Service, form: Form, tag: str = "") -> Json:
    if tag not in ("", "final"):
        raise RequestError(HTTPStatus.BAD_REQUEST, "only final labels are held, since all are trained on. Give no tag.")
    params = _params(LabelParams, form)
    scan = service.datastore.get(params.key(request, image))
    names = None if params.label_info is None else [entry.name for entry in params.label_info]
    submission = await service.read_label(scan, _file(form, "label", "the label"), names)
    replaced = scan.submission is not None
    service.datastore.submit(scan, submission)
    note = f"Held in memory only. Press Train within {service.datastore.hours:g} hours, or it is dropped."
    return describe_scan(scan) | {
        "replaced": replaced,
        "note": note,
        "datastore": describe_datastore(service.datastore),
    }


@router.post("/infer/{model}")
async def infer(
    request: Request,
    model: str,
    service: Service,
    form: Form,
    image: Id = "",
    session_id: Id = "",
    output: Literal["all", "image", "json"] = "all",
) -> Response:
    _require_model(model)
    params = _params(InferParams, form)
    if "file" in form:
        file = _file(form, "file", "the scan")
        suffix = _mask_suffix(params, file)
        segmenting = service.segmenter.segment(file, suffix)
    else:
        scan = service.datastore.get(ScanKey(session_id) if session_id else params.key(request, image))
        suffix = _mask_suffix(params, scan.file)
        segmenting = service.segment(scan, suffix)
    mask = await _while_connected(request, segmenting)
    if output == "json":
        return Response(mask.report.model_dump_json(), media_type="application/json")
    if output == "image":
        return Response(mask.content, media_type="application/octet-stream")
    # The client saves it under this name, in a folder that other clients may share.
    return form_reply(mask.report.model_dump_json(), f"mask-{secrets.token_hex(8)}{suffix}", mask.content)


@router.post("/train/")
@router.post("/train/{model}")
async def start_training(request: Request, service: Service, model: str = MODEL) -> TrainingStatus:
    _require_model(model)
    return service.train(parse_params(TrainOptions, await read_body(request))).status


@router.get("/train/")
async def training_status(service: Service, check_if_running: bool = False) -> TrainingStatus:
    run = _latest_run(service)
    if check_if_running and not run.running:
        raise RequestError(HTTPStatus.NOT_FOUND, "no training is running.")
    return run.status


@router.delete("/train/")
async def stop_training(service: Service) -> TrainingStatus:
    run = _latest_run(service)
    await run.stop()
    return run.status


def _params(model: type[Model], form: Mapping[str, FormPart]) -> Model:
    return parse_params(model, form["params"].content if "params" in form else b"")


def _file(form: Mapping[str, FormPart], name: str, stem: str) -> MemoryFile:
    if name not in form:
        raise RequestError(HTTPStatus.BAD_REQUEST, f"the form has no part named '{name}'. Send {stem} in it.")
    return MemoryFile.of(form[name], stem)


def _mask_suffix(params: InferParams, scan: MemoryFile) -> MaskSuffix:
    """Slicer always asks for .nrrd. Set to .seg.nrrd, it gives the scan that suffix, and takes overlapping segments."""
    layered = params.result_extension == ".nrrd" and scan.name.endswith(".seg.nrrd")
    return ".seg.nrrd" if layered else params.result_extension


def _require_model(model: str) -> None:
    if model != MODEL:
        raise RequestError(HTTPStatus.NOT_FOUND, f"there is no such model. The only one is '{MODEL}'.")


def _latest_run(service: LabelService) -> TrainingRun:
    if service.run is None:
        raise RequestError(HTTPStatus.NOT_FOUND, "no training has been started.")
    return service.run


async def _while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Give up the work if its client goes away. The request's body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    leaving.cancel()
    if working.cancel():
        raise ClientDisconnect
    return working.result()
