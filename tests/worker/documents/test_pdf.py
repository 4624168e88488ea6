"""What comes out of a PDF, read in this process."""

import io
import random
import re

import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.platypus import BaseDocTemplate, Frame, PageTemplate, Paragraph, SimpleDocTemplate, Table

from baton_contract.extraction import Fault
from baton_worker.documents import pdf, refusal
from baton_worker.documents.refusal import Refusal
from tests.worker.documents.making import HELVETICA, by_hand, column, drawn, placed, prose, scan, spelled, stream

TITLE = "A title that runs across the whole width of the page, above both of the columns that follow it"
LEFT, RIGHT = prose(1, 12, 215), prose(2, 9, 215)
TWO_COLUMNS = [(90, 760, TITLE), *column(72, 730, LEFT), *column(305, 730, RIGHT), (72, 560, TITLE.upper())]
WORDS = "BT /F 10 Tf 72 700 Td (The price) Tj ET"
UNMAPPED = (
    "/Subtype /Type0 /BaseFont /X /Encoding /Identity-H /DescendantFonts [<< /Type /Font /Subtype /CIDFontType2 "
    "/BaseFont /X /CIDSystemInfo << /Registry (Adobe) /Ordering (Identity) /Supplement 0 >> /DW 500 >>]"
)


def read(document):
    return pdf.read(document, lambda *_: None)


def lines(document):
    return [line for line in read(document).text.splitlines() if line]


def in_rows(strings):
    return sorted(strings, key=lambda string: (-string[1], string[0]))


def shuffled(strings):
    return random.Random(0).sample(strings, len(strings))


def word_by_word(strings):
    def words(x, y, text):
        for word in text.split():
            yield x, y, word
            x += pdfmetrics.stringWidth(f"{word} ", "Helvetica", 10)

    return shuffled([word for string in strings for word in words(*string)])


@pytest.mark.parametrize("order", [list, in_rows, shuffled, word_by_word, lambda strings: strings[::-1]])
def test_columns_are_read_one_after_the_other_in_whatever_order_they_were_drawn(order):
    assert lines(drawn(placed(order(TWO_COLUMNS)))) == [TITLE, *LEFT, *RIGHT, TITLE.upper()]


@pytest.mark.parametrize("order", [list, in_rows])
def test_three_columns_whose_lines_do_not_meet_keep_clear_of_the_header_and_the_footer(order):
    columns = [prose(seed, 10, 145) for seed in range(3)]
    body = [each for n, text in enumerate(columns) for each in column(60 + 160 * n, 730 - 5 * n, text)]
    strings = [(60, 800, "The Journal"), (500, 800, "17"), *body, (60, 40, "Printed in May")]
    expected = ["The Journal | 17", *columns[0], *columns[1], *columns[2], "Printed in May"]
    assert lines(drawn(placed(order(strings)))) == expected


def test_seeded_pages_of_columns_come_out_in_reading_order_with_no_word_lost():
    generator = random.Random(0)
    for seed in range(25):
        count, gutter, pitch = generator.choice([2, 3]), generator.uniform(10, 40), generator.uniform(11, 20)
        width = (480 - gutter * (count - 1)) / count
        texts = [prose(10 * seed + n, generator.randint(5, 20), width) for n in range(count)]
        strings = [each for n, text in enumerate(texts) for each in column(57 + (width + gutter) * n, 720, text, pitch)]
        page = placed(generator.choice([list, in_rows, shuffled])([(80, 750, TITLE), *strings]))
        assert lines(drawn(page)) == [TITLE, *(line for text in texts for line in text)], seed


@pytest.mark.parametrize("shown", [0, 90, 180, 270])
@pytest.mark.parametrize("written", [0, 90, 180, 270])
def test_a_page_reads_the_same_however_it_and_its_text_are_turned(shown, written):
    def page(canvas):
        canvas.setPageSize((900, 900))
        canvas.setPageRotation(shown)
        canvas.translate(450, 450), canvas.rotate(written), canvas.translate(-450, -450)
        placed(word_by_word(TWO_COLUMNS))(canvas)

    assert lines(drawn(page)) == [TITLE, *LEFT, *RIGHT, TITLE.upper()]


def test_a_stamp_in_the_margin_and_a_watermark_stay_out_of_the_sentences():
    def page(canvas):
        placed(column(72, 700, LEFT))(canvas)
        canvas.rotate(45), canvas.drawString(540, 370, "DRAFT")
        canvas.rotate(45), canvas.drawString(600, -30, "Received in March")

    assert lines(drawn(page)) == [*LEFT, "Received in March", "DRAFT"]


ROWS = [["Item", "Count", "Price"], ["Green tea", "12", "3.50"], ["Rye bread", "", "2.10"], ["Salt", "7", "0.80"]]


@pytest.mark.parametrize("order", [list, in_rows, shuffled])
def test_a_table_is_read_across_and_an_empty_cell_keeps_its_place(order):
    cells = [each for n, texts in enumerate(zip(*ROWS, strict=True)) for each in column(72 + 120 * n, 700, texts, 16)]
    expected = ["Item | Count | Price", "Green tea | 12 | 3.50", "Rye bread | | 2.10", "Salt | 7 | 0.80"]
    assert lines(drawn(placed(order(cells)))) == expected


def test_values_that_were_drawn_after_their_labels_stand_beside_them():
    labels, values = ["Name of the tenant:", "Address of the flat:"], ["Ada of the North Tower", "12 Long Harbour Road"]
    page = placed(column(72, 700, labels) + column(250, 700, values))
    assert lines(drawn(page)) == [f"{label} | {value}" for label, value in zip(labels, values, strict=True)]


@pytest.mark.parametrize(("cell_lines", "style"), [(1, [("GRID", (0, 0), (-1, -1), 0.5, "black")]), (3, [])])
def test_a_table_of_sentences_is_not_taken_for_columns(cell_lines, style):
    rows = [[" ".join(prose(2 * row + n, cell_lines, 180)) for n in range(2)] for row in range(4)]
    cells = [[Paragraph(text, ParagraphStyle("cell")) for text in row] for row in rows]
    SimpleDocTemplate(output := io.BytesIO()).build([Table(cells, [200, 200], style=style)])
    assert lines(output.getvalue()) == [" | ".join(row) for row in rows]


def test_a_list_keeps_its_numbers():
    items = prose(3, 4, 300)
    page = placed(in_rows(column(72, 700, ["1.", "2.", "3.", "4."]) + column(95, 700, items)))
    assert lines(drawn(page)) == [f"{number}. {item}" for number, item in enumerate(items, 1)]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Ærø naïve façade Łódź", "Ærø naïve façade Łódź"),
        ("cafe\u0301 Vie\u0323\u0302t", "café Việt"),
        ("o\ufb03ce \ufb01nal \ufb02ow e\ufb00ort", "office final flow effort"),
        ("10² ½ 🙂 𝛼 x^2 `a`", "10² ½ 🙂 𝛼 x^2 `a`"),
        ("שלום עולם"[::-1], "שלום עולם"),
    ],
)
def test_letters_come_out_as_they_would_be_typed(written, expected):
    assert read(spelled(written)).text == expected


def test_an_accent_that_is_drawn_over_its_letter_joins_it():
    # As TeX does it: the accent, a step back, and the letter. \302 is an acute, \310 a diaeresis, \365 a dotless i.
    content = r"BT /F 10 Tf 72 700 Td [(un r)-111(\302)444(esum)-111(\302)444(e na)28(\310)305(\365f)] TJ ET"
    assert read(by_hand(content)).text == "un résumé naïf"


JAPANESE = ["吾輩は猫である", "名前はまだ無い"]


def japanese(letters_at_a_time):
    def page(canvas):
        pdfmetrics.registerFont(UnicodeCIDFont("HeiseiMin-W3"))
        canvas.setFont("HeiseiMin-W3", 10)
        for x, y, text in column(72, 700, JAPANESE):
            for start in range(0, len(text), letters_at_a_time):
                canvas.drawString(x + 10 * start, y, text[start : start + letters_at_a_time])

    return page


@pytest.mark.parametrize("letters_at_a_time", [7, 1])
def test_japanese_in_a_font_that_is_not_embedded_is_read(letters_at_a_time):
    assert lines(drawn(japanese(letters_at_a_time))) == JAPANESE


def test_vertical_japanese_is_read_downwards_and_from_the_right():
    letters = "".join(JAPANESE)
    pairs = "".join(f"<{40 + code:04x}> <{ord(letter):04x}> " for code, letter in enumerate(letters))
    codes = ["".join(f"{40 + code:04x}" for code in range(start, start + 7)) for start in (0, 7)]
    content = f"BT /F 10 Tf 385 700 Td <{codes[1]}> Tj 15 0 Td <{codes[0]}> Tj ET"
    font = UNMAPPED.replace("Identity-H", "Identity-V").replace("500", "1000") + " /ToUnicode 4 0 R"
    assert lines(by_hand(content, font=font, extra=[stream(f"14 beginbfchar {pairs} endbfchar")])) == JAPANESE


def test_an_exponent_does_not_run_into_its_number():
    words = Paragraph(
        "Up to 10<super>12</super>, or 2<super>-3</super> on the 4<super>th</super>", ParagraphStyle("text")
    )
    SimpleDocTemplate(output := io.BytesIO()).build([words])
    assert read(output.getvalue()).text == "Up to 10^12, or 2^-3 on the 4th"


def test_a_cell_that_ends_in_a_hyphen_does_not_take_in_the_next_row():
    page = placed(column(72, 700, ["ada", "bob", "cyd"]) + column(200, 700, ["AA-", "B", "C"]))
    assert lines(drawn(page)) == ["ada | AA-", "bob | B", "cyd | C"]


@pytest.mark.parametrize("width", [110, 160])
def test_the_wide_spaces_of_justified_columns_are_not_taken_for_gutters(width):
    frames = [Frame(50 + (width + 5) * number, 100, width, 50_000 / width) for number in range(3)]
    paragraphs = [" ".join(prose(seed, 5, 300)) for seed in range(12)]
    document = BaseDocTemplate(output := io.BytesIO(), pageTemplates=[PageTemplate(frames=frames)])
    document.build([Paragraph(text, ParagraphStyle("justified", alignment=4, spaceAfter=5)) for text in paragraphs])
    assert re.sub(r"\[Page .\]", "", read(output.getvalue()).text).split() == " ".join(paragraphs).split()


def test_an_index_is_read_a_column_at_a_time():
    entries = [f"entry_{letter} {'. ' * 30}{number}" for number, letter in enumerate("abcdefghijklmnop")]
    page = placed(column(72, 700, entries[:8]) + column(310, 700, entries[8:]))
    assert lines(drawn(page)) == [entry.replace(". " * 30, "... ") for entry in entries]


def test_a_word_broken_at_the_end_of_a_line_is_mended_and_a_compound_keeps_its_hyphen():
    written = [
        "an extra-",
        "ordinary and well-",
        "known state-of-the-",
        "art Anglo-",
        "Saxon, pages 10-",
        "12, is well-known",
    ]
    expected = "an extraordinary and well-known state-of-the-art Anglo-Saxon, pages 10-12, is well-known"
    assert read(drawn(placed(column(72, 700, written)))).text == expected


def test_what_was_filled_into_a_form_stands_beside_its_label():
    def page(canvas):
        placed(column(72, 700, ["Name", "Member", "Size", "Notes"], 30))(canvas)
        form, size = canvas.acroForm, {"x": 150, "height": 18, "fontSize": 10}
        form.textfield(name="name", tooltip="Full name", value="Zoë Brandt", y=695, **size)
        form.checkbox(name="member", checked=True, x=150, y=667, size=12)
        form.choice(name="size", value="L", options=[("Small", "S"), ("Large", "L")], y=635, **size)
        form.textfield(name="notes", y=605, **size)

    expected = ["Name | [Full name: Zoë Brandt]", "Member | [member: checked]", "Size | [size: Large]", "Notes"]
    assert lines(drawn(page)) == expected


def test_comments_and_typed_notes_are_kept():
    notes = "/Annots [<< /Subtype /Text /Rect [72 600 90 620] /Contents (Too low) >> "
    notes += "<< /Subtype /FreeText /Rect [72 500 200 520] /Contents (Signed on Monday) >>]"
    document = by_hand(WORDS, page=notes)
    assert lines(document) == ["The price", "[Comment: Too low]", "[Signed on Monday]"]


def test_a_scanned_page_among_others_is_named_where_it_stood():
    outcome = read(drawn("One", scan, lambda _: None, "Four"))
    gap = "Page 2 is a scan or a picture with no text layer, and was not read."
    assert outcome.text == f"[Page 1]\nOne\n\n[{gap}]\n\n[Page 3 is blank, or damaged.]\n\n[Page 4]\nFour"
    assert outcome.gaps == [gap]


def test_a_scan_with_recognised_text_is_read():
    def page(canvas):
        scan(canvas)
        text = canvas.beginText(72, 700)
        text.setTextRenderMode(3), text.textLines(LEFT), canvas.drawText(text)

    assert (lines(drawn(page)), read(drawn(page)).gaps) == (LEFT, [])


def stamped(canvas):
    scan(canvas)
    canvas.drawString(400, 20, f"Scanned with a telephone, page {canvas.getPageNumber()}")


@pytest.mark.parametrize(
    ("document", "fault", "words"),
    [
        (b"%PDF-1.7\n" + random.Random(0).randbytes(3000), Fault.MALFORMED, "cannot be opened"),
        (drawn("One", "Two")[:-200], Fault.MALFORMED, "Fetch or export it again"),
        (by_hand(WORDS, WORDS).replace(b"7 0 obj", b"lost " * 9), Fault.MALFORMED, "nothing can be found on page 2"),
        (by_hand(), Fault.MALFORMED, "cannot be opened"),
        (drawn("Secret", encrypt=StandardEncryption("open sesame")), Fault.ENCRYPTED, "no password"),
        (drawn(scan), Fault.NO_TEXT, "has no text layer, as with a scan"),
        (drawn(stamped, stamped), Fault.NO_TEXT, "has no text layer, as with a scan"),
        (drawn("Cover", scan, scan), Fault.NO_TEXT, r"on 2 of its 3 pages \(2, 3\)"),
        (drawn(lambda _: None), Fault.NO_TEXT, "blank"),
        (by_hand("BT /F 10 Tf 72 700 Td <002b0048004f004f0052> Tj ET", font=UNMAPPED), Fault.GARBLED, "its fonts"),
        (spelled("\ue001\ue002\ue003 \ue004\ue005"), Fault.GARBLED, "its fonts"),
        (by_hand("", catalogue="/NeedsRendering true /AcroForm << /XFA [] >>"), Fault.UNSUPPORTED, "XFA"),
        (by_hand(*[""] * 5001, font=HELVETICA), Fault.TOO_LARGE, "5,001 pages"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_kind_of_unreadable_pdf_has_its_own_refusal(document, fault, words):
    with pytest.raises(Refusal, match=words) as refused:
        read(document)
    assert refused.value.fault is fault


def test_a_pdf_that_opens_with_no_password_is_read_as_a_viewer_would():
    assert read(drawn("Public", encrypt=StandardEncryption("", "owner"))).text == "Public"


def test_too_much_text_is_refused_and_not_cut(monkeypatch):
    monkeypatch.setattr(refusal, "MAX_TEXT_BYTES", 5)
    with pytest.raises(Refusal, match="Split it"):
        read(drawn("One", "Two"))


def test_a_pdf_with_bytes_changed_at_random_is_read_or_refused():
    generator, whole = random.Random(0), drawn(placed(TWO_COLUMNS), scan, "End", pageCompression=0)
    endings = set()
    for _ in range(100):
        document = bytearray(whole)
        for _ in range(generator.randint(1, 30)):
            document[generator.randrange(len(document))] = generator.choice(b"0123456789-. ()<>/e\0")
        try:
            endings.add(bool(read(bytes(document)).text))
        except Refusal as refused:
            endings.add(refused.fault)
    assert {True, Fault.MALFORMED} <= endings
