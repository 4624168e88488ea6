def replace_once(path, old, new):
    """An edit that fails when its target has moved, and so cannot quietly do nothing."""
    text = path.read_text()
    assert text.count(old) == 1, f"{path} has {text.count(old)} of {old!r}"
    path.write_text(text.replace(old, new))
