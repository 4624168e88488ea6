"""Compiles a grammar and takes its first steps, to show that the last slice safely can."""

import llguidance

_BYTES = llguidance.LLTokenizer("byte")  # our grammars name no tokens, so any vocabulary will do
_STEPS = 8
# The last slice's too. An object takes four items for each optional key, and a lexer's state a kilobyte or two.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, max_lexer_states=50_000, verbose_errors=False)


def run(grammar: str) -> str:
    matcher = llguidance.LLMatcher(_BYTES, grammar, log_level=0, limits=LIMITS)
    for _ in range(_STEPS):
        last_allowed = matcher.compute_logit_bias().rfind(200, 0, 256)
        if last_allowed < 0 or matcher.is_accepting():
            break
        matcher.consume_token(last_allowed)
    if objections := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError(objections)
    if last_allowed < 0 and not matcher.is_accepting():
        raise ValueError("no value can follow it")
    return ""
