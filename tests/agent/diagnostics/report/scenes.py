"""What the tests of real clusters share: a model to deploy, and a bundle as an operator gets it."""

import json
import re
import tarfile
from pathlib import Path

from tests.harness import wait_for
from tests.parity.fast_models import write_model


class Bundle:
    def __init__(self, path, printed=""):
        with tarfile.open(path) as archive:
            self.files = {member.name: archive.extractfile(member).read() for member in archive}
        self.printed = printed
        self.summary = self.files["summary.md"].decode()
        self.title = self.summary.partition("\n")[0]
        self.lead = self.summary.partition("\n## ")[0]

    @classmethod
    def of(cls, node, *arguments):
        path = Path(node.environment.get("TMPDIR", node.state.parent)) / "bundle.tar.gz"
        bundle = cls(path, node.run("bundle", "-o", path, *arguments).stdout)
        print(bundle.summary)  # pytest shows it if the test failed
        return bundle

    @property
    def causes(self):
        """The headline of everything that the summary calls a fault, the first cause first."""
        assert "\n## Earlier" not in self.summary
        return re.findall(r"^(?:# First cause: |### )(.*)", self.summary, re.MULTILINE)

    def lines(self, name):
        return [json.loads(line) for line in self.files[name].splitlines()]

    def says_only(self, cause, node, remedy):
        """Asserts that the first lines give this cause, node and remedy, and that no other fault is claimed."""
        (headline,) = self.causes
        assert re.fullmatch(cause, headline), headline
        _, _, named, advice, *_ = self.lead.splitlines()
        assert named == f"- Node: {node}"
        assert advice.startswith("- Remedy: ")
        assert remedy in advice
        assert self.printed.startswith("First cause: ")


def import_tiny(node):
    (folder := node.state.parent / "model").mkdir()
    node.run("import", write_model(folder / "tiny.gguf"), "--name", "tiny")


def deploy_tiny(node, slices):
    """Gives the last slice's status."""
    import_tiny(node)
    node.run("deploy", "tiny", "--slices", slices, "--context", 2048, "--parallel", 1)
    return node.deployment()["slices"][-1]


def until_collected(collector, kind, node, *words):
    """Waits until the collector's files hold an event of this kind by the node of this name, with these words in it."""
    wanted = [f'{{"kind":"{kind}"', f'"name":"{node}"', *words]

    def is_there():
        lines = (
            line for path in collector.state.glob("collected/*/*.jsonl") for line in path.read_bytes().splitlines()
        )
        return any(all(word.encode() in line for word in wanted) for line in lines)

    wait_for(is_there)
