"""What a cluster records about itself, and the tools that read it."""
