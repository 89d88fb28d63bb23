"""Readers, which give the bytes of records from files or from buckets."""
