"""What `baton doctor` checks: hosts, links, and a pipeline of stub workers."""
