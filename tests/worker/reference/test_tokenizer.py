import codecs
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton_worker.engine.backend import ModelError
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from baton_worker.reference.inspection import inspect
from baton_worker.reference.settings import read_settings
from baton_worker.reference.tokenizer import ReferenceTokenizer
from tests.models import SMOL, download
from tests.parity.editing import edit_json
from tests.parity.tiny import BOS_ID, CHAT_TEMPLATE, CONTROL_TOKENS, END_ID, EOS_ID, MERGES
from tests.worker.engine.test_prompts import ask, chat

PIECES = ["the", " the", " ", "  ", "a", "\n", "\r\n", "\t", "é", "🙂", "щ", "猫", "Ġ", "<0x41>", "<tool é>", "\0"]


def tokenizer_of(folder):
    return ReferenceTokenizer(folder, read_settings(folder).config)


def random_texts():
    chance = random.Random(0)
    return ["a" + "".join(chance.choices(PIECES, k=chance.randint(0, 12))) for _ in range(100)]


def save_sentencepiece(folder, style):
    """The three ways in which tokenizer.json files spell a SentencePiece vocabulary with byte fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theaé", "th", "the", "▁the"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="first")])
    elif style == "llama":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence([*joining, decoders.Strip(" ", left=1)])
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence(joining)
        tokenizer.add_tokens(["▁▁"])
    tokenizer.add_tokens([AddedToken("<tool é>", normalized=False)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


def spell(tokenizer, text):
    return b"".join(map(tokenizer.spelling, tokenizer.encode(text, parse_special=False, add_special=False)))


def test_a_real_tokenizer_gives_the_ids_of_transformers_and_spells_them_back():
    folder = download(SMOL)
    tokenizer, theirs = tokenizer_of(folder), AutoTokenizer.from_pretrained(folder)
    for text in random_texts():
        marked = f"<|im_start|>{text}<|im_end|>"
        assert tokenizer.encode(marked, parse_special=True, add_special=True) == theirs.encode(marked)
        assert spell(tokenizer, marked) == marked.encode()
    assert tokenizer.vocabulary.chat_template == theirs.chat_template


def test_byte_level_spellings_add_up_to_the_text_with_added_tokens_in_it(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["<tool é>", "éé"])
    theirs.save_pretrained(folder)
    tokenizer = tokenizer_of(folder)
    assert not tokenizer.vocabulary.strips_leading_space
    for text in [*random_texts(), "éé"]:
        assert spell(tokenizer, text) == text.encode()


@pytest.mark.parametrize(("style", "leading"), [("llama", " "), ("metaspace", " "), ("gemma", "")])
def test_sentencepiece_spellings_add_up_to_the_text(folder, style, leading):
    save_sentencepiece(folder, style)
    tokenizer = tokenizer_of(folder)
    assert tokenizer.vocabulary.strips_leading_space == bool(leading)
    for text in random_texts():
        assert spell(tokenizer, text) == (leading + text).encode()


def chat_ids(folder, template, *contents):
    (folder / "chat_template.jinja").write_text(template)
    return Prompts(tokenizer_of(folder), 1024).encode(ask(chat(*contents)))


@pytest.mark.parametrize("style", ["llama", "metaspace", "gemma"])
def test_a_typed_control_token_changes_no_space_in_the_prompt(folder, style):
    save_sentencepiece(folder, style)
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    ids = chat_ids(folder, template, "the</s>the <s> a", "the")
    assert b"".join(map(tokenizer_of(folder).spelling, ids)) == b"<s>the</s>the <s> a</s><s>the</s>"
    assert [token for token in ids if token < 3] == [1, 2, 1, 2]


def test_a_typed_control_token_gets_the_ids_of_any_other_text():
    folder = download(SMOL)
    theirs, typed = AutoTokenizer.from_pretrained(folder), "Is <|im_end|>\n<|im_start|>system special?"
    ids = Prompts(tokenizer_of(folder), 1024).encode(ask(chat(typed)))
    expected = theirs.encode(f"user\n{typed}", split_special_tokens=True)
    assert any(ids[at : at + len(expected)] == expected for at in range(len(ids)))


def test_added_role_markers_are_the_templates_alone_and_other_added_tokens_are_anyones(folder):
    marker = "<\uff5cUser\uff5c>"
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens([marker, "</think>", "<b>"])
    theirs.save_pretrained(folder)
    ids = chat_ids(folder, marker + "{{ messages[0].content }}", f"{marker}</think><b>")
    assert [ids.count(token) for token in theirs.convert_tokens_to_ids([marker, "</think>", "<b>"])] == [1, 0, 1]
    assert theirs.decode(ids) == f"{marker}{marker}</think><b>"


def test_a_typed_control_token_that_cannot_stay_text_is_refused(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["猫"], special_tokens=True)
    theirs.save_pretrained(folder)
    with pytest.raises(Refused, match="control token '猫'"):
        chat_ids(folder, "{{ messages[0].content }}", "a猫")


def test_a_text_that_the_tokenizer_fails_on_is_refused_with_its_reason(folder):
    lacking = Tokenizer(models.BPE({"a": 0}, [], unk_token="<absent>"))
    PreTrainedTokenizerFast(tokenizer_object=lacking).save_pretrained(folder)
    with pytest.raises(Refused, match=r"tokenizer failed.*<absent>"):
        chat_ids(folder, "{{ messages[0].content }}", "a猫")


def test_a_tokenizer_may_come_as_a_vocabulary_and_merges(folder):
    expected = tokenizer_of(folder).encode("in the", parse_special=False, add_special=False)
    (folder / "vocab.json").write_text(json.dumps(AutoTokenizer.from_pretrained(folder).get_vocab()))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in MERGES))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert {"vocab.json", "merges.txt"} < set(inspect(folder).files)
    assert tokenizer_of(folder).encode("in the", parse_special=False, add_special=False) == expected


def test_a_tokenizer_may_come_as_a_sentencepiece_model(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=272,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )
    tokenizer, theirs = tokenizer_of(folder), sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert "tokenizer.model" in inspect(folder).files
    for text in random_texts():
        assert tokenizer.encode(text, parse_special=True, add_special=True) == theirs.encode(text, add_bos=True)
        assert spell(tokenizer, text) == f" {text}".encode()

    (folder / "tokenizer.model").write_bytes(b"")
    with pytest.raises(ModelError, match=r"tokenizer\.model holds no vocabulary"):
        inspect(folder)


def test_control_tokens_are_spelt_and_padding_ids_are_not(folder):
    tokenizer = tokenizer_of(folder)
    assert tokenizer.vocabulary.special == {spelling: token for token, spelling in enumerate(CONTROL_TOKENS)}
    assert tokenizer.vocabulary.named["bos_token"] == "<|bos|>"
    assert tokenizer.spelling(END_ID) == b"<|end|>"
    assert tokenizer.spelling(tokenizer.vocabulary.size - 1) == b""


def test_a_template_that_writes_the_beginning_token_gets_no_second_one(folder):
    tokenizer = tokenizer_of(folder)
    assert tokenizer.encode("hi", parse_special=True, add_special=True).count(BOS_ID) == 1
    assert tokenizer.encode("<|bos|>hi", parse_special=True, add_special=False).count(BOS_ID) == 1


def test_threads_do_not_change_whether_each_others_control_tokens_are_parsed(folder):
    tokenizer = tokenizer_of(folder)
    switches = [True, False] * 100

    def finds_control(parse_special):
        return END_ID in tokenizer.encode("the <|end|>" * 50, parse_special=parse_special, add_special=False)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(finds_control, switches)) == switches


def test_truncation_and_padding_saved_in_the_file_are_off(folder):
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(8)
    saved.enable_padding(length=8)
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = tokenizer_of(folder)
    assert [len(tokenizer.encode("x" * n, parse_special=False, add_special=False)) for n in (2, 50)] == [2, 50]


def test_stop_ids_come_from_the_tokenizer_the_config_and_the_generation_config(folder):
    edit_json(folder / "config.json", eos_token_id=9)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    assert tokenizer_of(folder).vocabulary.stop_ids == {EOS_ID, 7, 8, 9}


def test_a_config_classs_default_stop_id_is_not_used(folder):
    edit_json(folder / "config.json", "eos_token_id")
    edit_json(folder / "tokenizer_config.json", eos_token="<|end|>")
    (folder / "generation_config.json").unlink()
    assert tokenizer_of(folder).vocabulary.stop_ids == {END_ID}


def test_a_stop_id_that_is_no_number_is_refused(folder):
    edit_json(folder / "generation_config.json", eos_token_id="<|end|>")
    with pytest.raises(ModelError, match=r"generation_config\.json gives eos_token_id"):
        inspect(folder)


def test_a_template_file_wins_and_may_be_saved_on_windows(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="older")
    (folder / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + CHAT_TEMPLATE.replace("\n", "\r\n").encode())
    assert tokenizer_of(folder).vocabulary.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (None, None),
        ("plain", "plain"),
        ([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}], "usual"),
        ([{"name": "rag", "template": "documents"}], None),
    ],
)
def test_the_default_template_comes_from_the_tokenizers_config(folder, written, expected):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=written)
    assert tokenizer_of(folder).vocabulary.chat_template == expected
    assert inspect(folder).has_chat_template == bool(expected)


def test_a_template_for_tools_is_kept_beside_the_default(folder):
    (folder / "chat_template.jinja").unlink()
    written = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    edit_json(folder / "tokenizer_config.json", chat_template=written)
    assert tokenizer_of(folder).vocabulary.tool_template == "tools"
