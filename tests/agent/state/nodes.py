"""The operations on a state folder that tests run in another process, perhaps of another release."""

import os
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from tests.agent.installation import packages

install = packages.install


def locate(root):
    os.environ["BATON_STATE"] = str(root)
    return StateFolder.locate()


def rollback(root, prefix):
    os.environ["BATON_STATE"] = str(root)
    packages.rollback(prefix)


def locate_or_complain(root, complaint):
    try:
        locate(root)
    except BatonError as error:
        Path(complaint).write_text(str(error))
