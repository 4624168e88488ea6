"""What the tests of a move run in a process that is to be killed."""

from pathlib import Path

from baton_agent.models.files import quietly
from baton_agent.node.folder import StateFolder
from baton_agent.state import moving


def move(root, place):
    moving.move(StateFolder(Path(root)), Path(place), quietly)
