"""Who is alive, and the table of names: a pure protocol, and the simulator that tests it."""
