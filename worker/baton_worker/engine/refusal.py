"""A request that is itself at fault."""

from baton_contract.worker_pb2 import Refusal


class Refused(Exception):
    def __init__(self, message: str, *, param: str, code: str = "") -> None:
        message = message.encode(errors="replace").decode()  # it may quote a lone surrogate from a client's JSON
        super().__init__(message)
        self.refusal = Refusal(message=message, param=param, code=code)
