"""Files on a shared disk: atomic writes, locks, the cache and the run folder."""
