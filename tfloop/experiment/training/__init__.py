"""The train and find_lr commands: from settings and files to a finished run.

`preflight` checks what it can without TensorFlow, `assembly` makes the data, model and task, `job`
trains them, and `finishing` writes the thresholds and the report.
"""
