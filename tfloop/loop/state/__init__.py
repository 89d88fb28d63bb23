"""All that changes in training: variables, optimizer state and running metrics."""
