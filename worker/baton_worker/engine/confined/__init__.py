"""Runs what others wrote, chat templates and schemas, in a child process under limits on time and memory.

Neither can be stopped from inside: one expression of a template can take hours or gigabytes, and llguidance ends the
process when it runs out of memory or stack. The child imports nothing else of the worker, so it is small.
"""
