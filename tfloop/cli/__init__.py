"""The command line: parses flags, runs a command, and turns errors into exit statuses."""
