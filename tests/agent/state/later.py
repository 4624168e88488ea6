"""What a later release would change in the agent: the format of its state, and what it tells other nodes."""

MIGRATION = """
def _move_the_key_and_number_the_records(copy):
    if (copy / "api-key").exists():
        (copy / "api-key").rename(copy / "mesh/api-key")
    for path in copy.glob("models/*/record.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))


MIGRATIONS += (_move_the_key_and_number_the_records,)
FORMAT = len("""
PATCHES = {
    "state/formats.py": ("FORMAT = len(", MIGRATION),
    "state/contents.py": ('"api-key"', '"api-key", "mesh/api-key"'),
    "node/folder.py": ('"api-key"', '"mesh/api-key"'),
    "models/record.py": ("VERSION = 1", "VERSION = 2"),
}
# Every record gains a field, and every file of a model one more piece, which gives the model another digest.
HABITS = {
    "mesh/roster.py": ("    def but(self, ", "    novelty: int = 99\n\n    def but(self, "),
    "models/catalogue.py": ("return tuple(spans)", "return (*((1, layers) for _, layers in spans[:1]), *spans)"),
}


def give_another_format(agent):
    """`agent` is a copy of the folder baton_agent."""
    _patch(agent, PATCHES)


def give_other_habits(agent):
    _patch(agent, HABITS)


def _patch(agent, patches):
    for name, (old, new) in patches.items():
        text = (agent / name).read_text()
        assert old in text
        (agent / name).write_text(text.replace(old, new))
