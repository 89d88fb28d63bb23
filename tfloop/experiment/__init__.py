"""What each command does, from typed settings."""
