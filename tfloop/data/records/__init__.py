"""The TFRecord format, and the schema that says what the records hold."""
