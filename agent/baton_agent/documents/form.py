"""Reads the multipart form of an upload as it arrives, so that the file is never held in memory."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from baton_agent.errors import BatonError
from baton_contract.tracebacks import MayQuote

FILE_FIELD = "file"
# All of a form that is not the file: boundaries, headers and the other fields.
MAX_OVERHEAD_BYTES = 1 << 16
# The parser is Python, and other requests get their turn between pieces.
_PIECE_BYTES = 1 << 16
_WRITE_BYTES = 1 << 20


class BadForm(BatonError, MayQuote):
    pass


@dataclass(frozen=True)
class Form:
    filename: str | None
    fields: dict[str, str]


async def read_form(content_type: str, body: AsyncIterator[bytes], write: Callable[[bytes], Awaitable[None]]) -> Form:
    media_type, options = parse_options_header(content_type)
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise BadForm("An upload must be multipart/form-data, with the fields `file` and `purpose`.")
    received_bytes = 0
    try:
        parts = _Parts(options[b"boundary"])
        async for chunk in body:
            for start in range(0, len(chunk), _PIECE_BYTES):
                received_bytes += len(piece := chunk[start : start + _PIECE_BYTES])
                parts.parser.write(piece)
                if received_bytes - parts.file_bytes > MAX_OVERHEAD_BYTES:
                    raise BadForm(f"Besides its file, the form is over the limit of {MAX_OVERHEAD_BYTES:,} bytes.")
            if len(parts.unwritten) >= _WRITE_BYTES:
                await write(parts.take())
        if not parts.is_complete:
            raise BadForm("The form ends before its closing boundary, so the file may be cut short. Upload it again.")
        form = Form(parts.filename, {name: value.decode() for name, value in parts.fields.items()})
    except FormParserError as error:
        raise BadForm(f"The body is not valid multipart/form-data: {error}.") from None
    except UnicodeError:
        raise BadForm("The form's names and fields must be UTF-8 text.") from None
    await write(parts.take())
    return form


class _Parts:
    def __init__(self, boundary: bytes) -> None:
        self.fields: dict[str, bytearray] = {}
        self.filename: str | None = None
        self.unwritten = bytearray()
        self.file_bytes = 0
        self.is_complete = False
        self._header_name, self._header_value, self._disposition = bytearray(), bytearray(), b""
        self._sink = bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._take_data,
                "on_end": self._end,
            },
        )

    def take(self) -> bytes:
        data = bytes(self.unwritten)
        self.unwritten.clear()
        return data

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition, name = b"", options.get(b"name", b"").decode()
        if name in self.fields or (name == FILE_FIELD and self.filename is not None):
            raise BadForm(f"The form has the field {name[:100]!r} twice.")
        if name == FILE_FIELD:
            self.filename, self._sink = options.get(b"filename", b"").decode(), self.unwritten
        else:
            self._sink = self.fields[name] = bytearray()

    def _take_data(self, data: bytes, start: int, end: int) -> None:
        self._sink += data[start:end]
        if self._sink is self.unwritten:
            self.file_bytes += end - start

    def _end(self) -> None:
        self.is_complete = True
