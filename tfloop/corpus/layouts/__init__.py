"""The kinds of file that hold labels. Each is read into a `Table`."""
