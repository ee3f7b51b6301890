"""The replies that describe a server, in the shape that MONAI Label's plug-in for Slicer reads."""

from importlib.metadata import version
from statistics import fmean

from medcss.io.names import listed
from medcss.server.datastore import Datastore, HeldScan
from medcss.server.inference import served_values
from medcss.server.messages import TrainOptions
from medcss.server.service import LabelService
from medcss.server.settings import MB
from medcss.server.training import TrainingStatus

MODEL = "medcss"
NAME = "medcss (not a certified medical device)"

Json = dict[str, object]


def describe_server(service: LabelService) -> Json:
    values, datastore = served_values(service.store().values), service.datastore
    status = service.run.status if service.run else None
    # Slicer shows a model's description as a tooltip, and has no other place for a message.
    description = " ".join([_waiting(datastore), *(status.details[-1:] if status else ())])
    model = {"type": "segmentation", "labels": values, "dimension": 3, "description": description, "config": {}}
    trainer = {"description": "Adds a step from the submitted labels.", "config": TrainOptions().model_dump()}
    return {
        "name": f"{NAME}: {datastore.expired} label(s) expired untrained" if datastore.expired else NAME,
        "description": description,
        "version": version("medcss"),
        "labels": list(values),
        "models": {MODEL: model} if values else {},
        "trainers": {MODEL: trainer},
        "strategies": {},
        "scoring": {},
        "train_stats": {MODEL: _as_epochs(status)} if status else {},
        "datastore": describe_datastore(datastore),
    }


def describe_datastore(datastore: Datastore) -> Json:
    """Slicer enables its Train button while `completed` is above 0."""
    return {
        "total": sum(not scan.is_spare for scan in datastore.scans),
        "completed": len(datastore.labelled),
        "expired": datastore.expired,
        "held_mb": round(datastore.size / MB, 3),
        "capacity_mb": datastore.capacity / MB,
        "hours": datastore.hours,
    }


def describe_scan(scan: HeldScan) -> Json:
    label = scan.submission
    return {
        "scan": scan.number,
        "image": scan.image_id,
        "drawn": label.present if label else [],
        "absent": [name for name in label.names if name in label.absent] if label else [],
        "unlabelled": label.unlabelled if label else [],
    }


def _waiting(datastore: Datastore) -> str:
    labelled = datastore.labelled
    which = f" (scan {listed(labelled)})" if labelled else ""
    expired = f" {datastore.expired} expired untrained." if datastore.expired else ""
    return f"{len(labelled)} label(s) wait for Train{which}.{expired}"


def _as_epochs(status: TrainingStatus) -> Json:
    """Slicer's bar counts epochs, so it is given percent."""
    dice = {"best_metric": fmean(status.dice.values())} if status.dice else {}
    return {"epoch": round(100 * status.done), "total_epochs": 100, **dice}
