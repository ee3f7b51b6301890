"""`predict --watch`: segment what arrives in a folder, once it is complete."""

import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event

from medcss.errors import ConfigError, DataError, MedcssError, OutputError
from medcss.io.arrivals import Arrival, Inbox
from medcss.io.dicom.curation import for_prediction
from medcss.io.outputs.folder import OutputFolder
from medcss.progress import silent
from medcss.site.predicted import Prediction
from medcss.site.prediction import PredictOptions, Run
from medcss.site.predictor import Predictor

POLL_SECONDS = 1.0
REST = 4
"""In a large folder, it waits this many times as long as a look takes."""


def watch(
    current: Callable[[], Predictor],
    source: Path,
    outputs: OutputFolder,
    options: PredictOptions,
    settle_seconds: float,
    stop: Event,
) -> Iterator[Prediction]:
    """Check the arguments now, and return the results as they come. `current` gives the site as it is then."""
    if not 0 < settle_seconds < math.inf:
        raise ConfigError(f"--settle: {settle_seconds} is no time to wait. Give seconds, above 0.")
    if not source.is_dir():
        raise DataError(f"{source}: is no folder, so it cannot be watched. Make it, or check the path.")
    root, results = source.resolve(), outputs.path.resolve()
    if root == results:
        raise ConfigError(f"{source}: is both watched and written to. Give the results a folder of their own.")
    predictor = current()
    Run(predictor, outputs, options).predict(root, [], silent)  # After a kill, it brings the tables up to date.
    by_study = options.append or any(len(names) > 1 for names in predictor.channel_sets)
    inbox = Inbox(root, settle_seconds, by_study=by_study, without=results)
    return _follow(inbox, lambda: Run(current(), outputs, options), stop)


def _follow(inbox: Inbox, start_run: Callable[[], Run], stop: Event) -> Iterator[Prediction]:
    while not stop.is_set():
        started = time.monotonic()
        arrivals = inbox.look(started)
        next_look = time.monotonic() + max(
            min(POLL_SECONDS, inbox.settle_seconds / 2), REST * (time.monotonic() - started)
        )
        for arrival in arrivals:
            prediction = _predict(start_run(), inbox.root, arrival)
            arrival.group.taken = True
            if prediction:
                yield prediction
            if stop.is_set() or time.monotonic() > next_look:
                break
        stop.wait(next_look - time.monotonic())


def _predict(run: Run, root: Path, arrival: Arrival) -> Prediction | None:
    """None if there is nothing new in it. Only a fault of the site or of the output folder is raised."""
    try:
        folder = Path(os.path.commonpath([file.parent for file in arrival.files]))
        cases = for_prediction(folder, arrival.cases(root), run.predictor.channel_sets, append=run.options.append)
        jobs = [job for job in run.jobs(cases) if not run.folder.has_had(job)]
        return run.predict(root, jobs, silent) if jobs else None
    except Exception as error:  # One odd scan must not stop the service, and stop it again at each restart.
        if isinstance(error, OSError | OutputError) or (
            isinstance(error, MedcssError) and not isinstance(error, DataError)
        ):
            raise
        file = arrival.files[0]
        reason = str(error) if isinstance(error, DataError) else f"{file}: could not be segmented ({error!r})."
        return Prediction(run.outputs.path, run.predictor.values, (), {file.name: reason})
