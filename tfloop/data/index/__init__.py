"""The index of a set of TFRecords: where each record lies, and what it holds."""
