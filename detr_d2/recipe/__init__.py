"""From a config, data and weights to the settings of a run."""
