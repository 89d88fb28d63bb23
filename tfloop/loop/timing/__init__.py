"""How fast the steps go, and where the time of a job went."""
