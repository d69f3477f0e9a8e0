"""Anchor sizes that suit a data set."""
