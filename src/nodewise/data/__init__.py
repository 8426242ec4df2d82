"""From a source to samples with loss masks, and the rewards that score answers."""
