import re

from hypothesis import given, settings
from hypothesis import strategies as st

from baton_worker.engine.template import any_of


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text("<|a", max_size=4), max_size=8), st.text("<|a", max_size=6))
def test_a_pattern_of_texts_finds_the_longest_of_them(texts, text):
    found = re.match(any_of(texts), text)
    assert (found and found[0]) == max(
        (each for each in texts if each and text.startswith(each)), key=len, default=None
    )
