"""Flags and flagfiles in, settings out; errors to messages and exit statuses."""
