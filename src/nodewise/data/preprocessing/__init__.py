"""Tokenises rows into a cache entry."""
