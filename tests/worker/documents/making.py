"""Makes PDFs for tests."""

import io
import random
import zlib

from reportlab.lib.pagesizes import A4
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfgen.canvas import Canvas

_WORDS = (
    "river stone market window garden letter winter harbour engine candle meadow silver the of and a to in that was "
    "carried opened counted followed remembered quietly slowly between across before"
)


def drawn(*pages, **options):
    """Each page is a function of a reportlab canvas, or a line of text."""
    output = io.BytesIO()
    canvas = Canvas(output, A4, invariant=True, **options)
    for page in pages:
        canvas.setFont("Helvetica", 10)
        canvas.drawString(72, 700, page) if isinstance(page, str) else page(canvas)
        canvas.showPage()
    canvas.save()
    return output.getvalue()


def prose(seed, lines, width):
    """Lines of 10-point Helvetica that fill this many points."""
    generator, found = random.Random(seed), [""]
    while len(found) <= lines:
        word = generator.choice(_WORDS.split())
        if pdfmetrics.stringWidth(f"{found[-1]} {word}", "Helvetica", 10) > width:
            found.append("")
        found[-1] = f"{found[-1]} {word}".strip()
    return found[:lines]


def column(x, top, lines, pitch=12):
    return [(x, top - pitch * number, line) for number, line in enumerate(lines)]


def placed(strings):
    """A page of (x, y, text), drawn in this order."""
    return lambda canvas: [canvas.drawString(*string) for string in strings]


def scan(canvas):
    canvas.addLiteral("q 595 0 0 842 0 0 cm BI /W 2 /H 2 /BPC 8 /CS /G /F /AHx ID 00ff80ff> EI Q")


HELVETICA = "/Subtype /Type1 /BaseFont /Helvetica"


def by_hand(*contents, font=HELVETICA, page="", catalogue="", extra=()):
    """A page for each content stream, in which /F is the font. The `extra` objects are numbered from 4."""
    first = 4 + len(extra)
    kids = " ".join(f"{first + 2 * number} 0 R" for number in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalogue} >>",
        f"<< /Type /Pages /Count {len(contents)} /Kids [{kids}] >>",
        f"<< /Type /Font {font} >>",
        *extra,
    ]
    for content in contents:
        resources = f"/Resources << /Font << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R"
        objects += [f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] {resources} {page} >>", stream(content)]
    body, offsets = "%PDF-1.7\n", []
    for number, each in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{each}\nendobj\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n" + "".join(f"{at:010} 00000 n \n" for at in offsets)
    trailer = f"trailer\n<< /Root 1 0 R /Size {len(objects) + 1} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + trailer).encode("latin-1")


def stream(content):
    packed = zlib.compress(content.encode("latin-1")).decode("latin-1")
    return f"<< /Length {len(packed)} /Filter /FlateDecode >>\nstream\n{packed}\nendstream"


def spelled(text):
    """A page that draws these characters, whatever they are, through a font with a Unicode map."""
    codes = {character: 65 + number for number, character in enumerate(dict.fromkeys(text.replace(" ", "")))}
    pairs = "".join(f"<{code:02x}> <{character.encode('utf-16-be').hex()}>\n" for character, code in codes.items())
    cmap = f"1 begincodespacerange <00> <ff> endcodespacerange {len(codes)} beginbfchar\n{pairs}endbfchar"
    content = f"BT /F 10 Tf 72 700 Td <{bytes(codes.get(character, 32) for character in text).hex()}> Tj ET"
    return by_hand(content, font=f"{HELVETICA} /ToUnicode 4 0 R", extra=[stream(cmap)])
