"""The controlling process: it submits jobs, shows progress, attaches and stops."""
