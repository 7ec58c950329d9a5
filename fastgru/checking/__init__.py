"""Checks a GPU kernel against the reference on a card, and keeps the verdict."""
