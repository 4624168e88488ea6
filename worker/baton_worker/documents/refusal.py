"""How any part of the job gives up on a document."""

from baton_contract.extraction import MAX_TEXT_BYTES, Fault


class Refusal(Exception):
    """`cause` follows the document's name in a sentence."""

    def __init__(self, fault: Fault, cause: str) -> None:
        super().__init__(cause)
        self.fault = fault


def check_length(text_bytes: int) -> None:
    if text_bytes > MAX_TEXT_BYTES:
        raise Refusal(Fault.TOO_LARGE, f"has over {MAX_TEXT_BYTES // 10**6} MB of text, which is the limit. Split it.")
