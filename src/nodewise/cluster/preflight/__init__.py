"""Checks of the hosts and their network, made before any rank starts."""
