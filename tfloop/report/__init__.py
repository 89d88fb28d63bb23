"""The HTML pages, their plots, and the tables for the terminal.

All that depends on the kind of the labels is in `presenters/`.
"""
