"""The error that has an HTTP status of its own."""

from http import HTTPStatus

from medcss.errors import MedcssError


class RequestError(MedcssError):
    """A request is refused. The message goes to its client alone, and never to the log."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status
