"""`--backbone`: training a new head on a pretrained encoder, which is frozen or thawed."""
