"""What the control plane hands to ranks: frozen, typed, and complete with absolute paths."""
