"""Turns tables of recordings and labels into clips.

`readers/` makes a `Table` of each kind of file. The other modules work on tables of any kind, and
`manifest.read` calls them in order.
"""
