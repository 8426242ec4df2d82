"""Other trainers: their arguments as config keys and back, their logs, and running them."""
