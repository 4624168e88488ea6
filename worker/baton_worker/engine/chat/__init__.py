"""Conversations: how a model is shown tools and earlier turns, and how its reply is taken apart."""
