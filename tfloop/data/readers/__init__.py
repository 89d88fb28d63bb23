"""Readers, which fetch the bytes of records from files or from buckets."""
