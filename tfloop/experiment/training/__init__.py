"""The train and find_lr commands: from settings and files to a finished run."""
