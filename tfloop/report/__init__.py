"""The HTML pages, their plots, and the tables for the terminal."""
