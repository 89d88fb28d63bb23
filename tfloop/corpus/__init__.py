"""From recordings and their labels to shards: listing, cutting, splitting and writing."""
