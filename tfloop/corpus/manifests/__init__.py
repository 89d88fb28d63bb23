"""Turns tables of recordings and labels into clips.

`readers/` makes a `Table` of each kind of file. The rest works on tables, whatever their kind,
and `manifest.py` takes its steps in order.
"""
