"""Small changes to pasted functions, and the proof that an answer made them."""

import ast
import re

# The end of a block of code. What a model says after it is not the edit.
END = "\n```\n"

MERGE = '''\
def merge(left, right):
    """Merge two sorted lists into one sorted list."""
    result = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    result.extend(left[i:])
    result.extend(right[j:])
    return result
'''
COUNT = '''\
def count(path, limit=10):
    """Return the most common words in a text file."""
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                word = word.strip(".,;:!?")
                if word:
                    counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    return ranked[:limit]
'''
# The function, and its name before and after. The smallest model can do no more than rename.
EDITS = [(MERGE, "merge", "combine_lists"), (COUNT, "count", "common_words")]


def request(number):
    source, old, new = EDITS[number % len(EDITS)]
    return f"```python\n{source}```\n\nRename the function `{old}` to `{new}`. Reply with the whole function."


def check(number, answer):
    source, old, new = EDITS[number % len(EDITS)]
    expected = _code(source.replace(f"def {old}(", f"def {new}("))
    block = re.search(r"^def .*?(?=^```|\Z)", answer, re.DOTALL | re.MULTILINE)
    assert block and _code(block[0]) == expected, f"the answer is not the edited function: {answer!r}"


def _code(source):
    """A model may fairly reword the docstring to suit the new name."""
    return ast.dump(ast.parse(re.sub(r'""".*?"""', '""', source, flags=re.DOTALL)))
