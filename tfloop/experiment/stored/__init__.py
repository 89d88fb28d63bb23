"""From a stored run's folder to a model that scores clips, for every format."""
