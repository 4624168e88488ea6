"""Documents: having their text extracted, and keeping uploaded files. Nothing here looks inside one."""
