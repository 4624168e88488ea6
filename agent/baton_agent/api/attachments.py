"""Files that are parts of messages, and what turns them into text."""

from dataclasses import dataclass
from typing import Protocol

from fastapi import APIRouter


@dataclass(frozen=True)
class Attachment:
    """It has either `data` or `file_id`."""

    param: str  # where it stands in the request, such as "messages[0].content[1]"
    filename: str  # as the client gave it, so perhaps empty
    data: bytes | None
    file_id: str | None


class Documents(Protocol):
    def routes(self) -> APIRouter: ...

    async def text(self, attachment: Attachment, caller: str) -> str:
        """What the model reads in the file's place, or an `ApiError`. It is cancelled if the client hangs up."""
