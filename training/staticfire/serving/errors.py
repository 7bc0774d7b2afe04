"""What a server answers when it does not answer."""

from staticfire.config.storage import Json


class ApiError(Exception):
    """An HTTP status, with a body in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> Json:
        kinds = {402: "insufficient_quota", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
