import shutil

from baton_build.recipe import CHECKOUT


def copy_checkout(folder):
    """The working tree, without anything that a build has made in it."""
    return shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "dist", "__pycache__"))
