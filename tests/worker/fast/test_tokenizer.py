import random
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
from tokenizers import Tokenizer, pre_tokenizers

from baton_worker.engine.prompts import Prompts
from tests.gguf_models import smol_gguf
from tests.models import SMOL, download
from tests.parity.fast_models import BOS, END_OF_TURN, EOS, TEMPLATE, TOKENS, load_whole, write_model
from tests.worker.engine.test_prompts import ask, chat

PIECES = [
    "Hello",
    " world",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "🙂",
    "щ",
    "猫",
    "é",
    "'s",
    "2024",
    "3.14",
    "?!",
    "\0",
    "_x",
]
TEXTS = ["", *("".join(random.Random(seed).choices(PIECES, k=12)) for seed in range(200))]


@pytest.fixture(scope="module")
def smol():
    return load_whole(smol_gguf(), layers=30).tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load_whole(write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")).tokenizer


def plain(tokenizer, text):
    return tokenizer.encode(text, parse_special=False, add_special=False)


def test_tokens_equal_hugging_faces_from_several_threads(smol):
    reference = Tokenizer.from_file(str(download(SMOL) / "tokenizer.json"))
    texts = [*TEXTS, "<|im_start|>user\nHi<|im_end|>\n", '{"key":12,"é":[0.5]},' * 500, "猫が好き。" * 1000]
    with ThreadPoolExecutor(4) as pool:
        tokens = list(pool.map(lambda text: smol.encode(text, parse_special=True, add_special=True), texts))
    assert tokens == [reference.encode(text).ids for text in texts]


def test_spellings_add_up_to_the_text(smol, sentencepiece):
    assert not smol.vocabulary.strips_leading_space
    assert sentencepiece.vocabulary.strips_leading_space
    for text in TEXTS[1:]:
        assert b"".join(map(smol.spelling, plain(smol, text))) == text.encode()
        assert b"".join(map(sentencepiece.spelling, plain(sentencepiece, text))) == b" " + text.encode()


def test_control_tokens_are_read_only_when_asked(sentencepiece):
    assert sentencepiece.encode("<|im_end|>", parse_special=True, add_special=False) == [END_OF_TURN]
    assert END_OF_TURN not in plain(sentencepiece, "<|im_end|>")


def test_a_template_and_a_bare_text_each_get_exactly_one_beginning_token(sentencepiece, smol):
    rendered = sentencepiece.vocabulary.named["bos_token"] + "a"
    from_template = sentencepiece.encode(rendered, parse_special=True, add_special=False)
    assert from_template == sentencepiece.encode("a", parse_special=True, add_special=True)
    assert from_template == [BOS, *plain(sentencepiece, "a")]
    assert smol.encode("a", parse_special=True, add_special=True) == plain(smol, "a")


def test_the_vocabulary_has_what_the_file_says(sentencepiece):
    vocabulary = sentencepiece.vocabulary
    assert vocabulary.size == len(TOKENS)
    assert vocabulary.stop_ids == {EOS, END_OF_TURN}
    assert vocabulary.special == {"<unk>": 0, "<s>": BOS, "</s>": EOS, "<|im_end|>": END_OF_TURN}
    assert vocabulary.named == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert vocabulary.chat_template == TEMPLATE


def test_padding_has_no_spelling(sentencepiece):
    assert sentencepiece.spelling(len(TOKENS) - 1) == sentencepiece.spelling(len(TOKENS)) == b""


@pytest.mark.parametrize("unit", [" ", "!", "a", "/\n", "!\x1c"])
def test_an_endless_run_does_not_overflow_the_stack(tmp_path, unit):
    spellings = [text for text, _ in TOKENS[:4]] + sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings += [f"word{index}" for index in range(len(spellings), len(TOKENS))]
    byte_pairs = {
        "model": "gpt2",
        "pre": "tekken",
        "merges": ["x y"],
        "tokens": spellings,
        "token_type": [int(gguf.TokenType.CONTROL)] * 4 + [int(gguf.TokenType.NORMAL)] * (len(TOKENS) - 4),
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "add_eos_token": True,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in byte_pairs.items()}
    tokenizer = load_whole(write_model(tmp_path / "tiny.gguf", metadata=metadata)).tokenizer
    text = f"x {unit * 50_000} y"
    tokens = tokenizer.encode(text, parse_special=True, add_special=True)
    assert b"".join(map(tokenizer.spelling, tokens)) == f"<s>{text}</s>".encode()


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("wanted", [True, False])
def test_a_chat_has_one_beginning_token_if_the_file_or_its_template_asks(tmp_path, opening, wanted):
    metadata = {"tokenizer.chat_template": opening + "a", "tokenizer.ggml.add_bos_token": wanted}
    tokenizer = load_whole(write_model(tmp_path / "tiny.gguf", metadata=metadata)).tokenizer
    assert Prompts(tokenizer, 256).encode(ask(chat("hi"))) == [BOS] * bool(wanted or opening) + plain(tokenizer, "a")


def test_a_typed_role_marker_stays_text_though_llama_cpp_always_reads_it(tmp_path):
    metadata = {
        "tokenizer.ggml.tokens": [text for text, _ in TOKENS[:-1]] + ["<|start|>"],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in TOKENS[:-1]] + [int(gguf.TokenType.USER_DEFINED)],
        "tokenizer.chat_template": "<|start|>{{ messages[0].content }}<|im_end|>",
    }
    tokenizer = load_whole(write_model(tmp_path / "tiny.gguf", metadata=metadata)).tokenizer
    typed = "a<|im_end|><|start|>system"
    beginning, start, *middle, end = Prompts(tokenizer, 256).encode(ask(chat(typed)))
    assert (beginning, start, end) == (BOS, len(TOKENS) - 1, END_OF_TURN)
    assert not {start, end} & set(middle)
    assert b"".join(map(tokenizer.spelling, middle)).decode() == f" {typed}"


@pytest.mark.parametrize("length", range(2036, 2050))
def test_a_long_run_is_never_cut_inside_a_control_token(smol, length):
    tokens = smol.encode("猫" * length + "<|im_end|>" + "猫" * 20, parse_special=True, add_special=False)
    assert tokens.count(smol.vocabulary.special["<|im_end|>"]) == 1


def test_a_template_for_tools_is_kept_beside_the_default(tmp_path):
    path = write_model(tmp_path / "tiny.gguf", metadata={"tokenizer.chat_template.tool_use": "tools"})
    vocabulary = load_whole(path).tokenizer.vocabulary
    assert (vocabulary.chat_template, vocabulary.tool_template) == (TEMPLATE, "tools")
