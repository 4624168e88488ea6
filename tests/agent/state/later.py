"""What a later release would change in the agent, to store its state in another format."""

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


def give_another_format(agent):
    """`agent` is a copy of the folder baton_agent."""
    for name, (old, new) in PATCHES.items():
        text = (agent / name).read_text()
        assert old in text
        (agent / name).write_text(text.replace(old, new))
