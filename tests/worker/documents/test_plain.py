import io
import zipfile

import pytest

from baton_contract.extraction import Fault
from baton_worker.documents import kinds, plain
from baton_worker.documents.refusal import Refusal

TEXT = "  Café 🙂\n\n\tA file may mention %PDF-1.7."


def read(document, claims_pdf=False):
    assert not kinds.is_pdf(document, claims_pdf=claims_pdf)
    return plain.read(document).text


def zipped(name):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return output.getvalue()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"))],
)
def test_text_reads_the_same_however_it_was_saved(mark, encoding, ending):
    assert read(f"{mark}{TEXT}\n".replace("\n", ending).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("document", "fault", "words"),
    [
        ("one\ncafé au lait".encode("cp1252"), Fault.ENCODING, "line 2 has the byte 0xE9. If it is text, save it as"),
        ("one\ntwo".encode("utf-16")[:-1], Fault.ENCODING, "nor UTF-16 text: line 2"),
        ("plain".encode("utf-16-le"), Fault.ENCODING, "UTF-16 with no byte-order mark"),
        (b"", Fault.NO_TEXT, "is empty"),
        (b"\xef\xbb\xbf \r\n", Fault.NO_TEXT, "blank lines"),
        (zipped("word/document.xml"), Fault.UNSUPPORTED, "a Word document"),
        (zipped("report.pdf"), Fault.UNSUPPORTED, "a ZIP archive"),
        (b"\x89PNG\r\n\x1a\n", Fault.UNSUPPORTED, "a PNG image"),
        (b"\xff\xd8\xff\xe0", Fault.UNSUPPORTED, "a JPEG image"),
        (rb"{\rtf1\ansi Hello}", Fault.UNSUPPORTED, "an RTF document"),
    ],
)
def test_what_is_not_plainly_text_is_refused_with_the_cause(document, fault, words):
    with pytest.raises(Refusal, match=words) as refused:
        read(document)
    assert refused.value.fault is fault


def test_a_web_page_that_was_saved_as_a_pdf_is_not_read_as_text():
    with pytest.raises(Refusal, match="is called a PDF"):
        read(b"<html>Please log in</html>", claims_pdf=True)
