"""The collector that runs alone, for nodes that may never join, and how it is reached."""
