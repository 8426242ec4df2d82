"""Recognises a row's format, and reads it as a chat, a prompt or text."""
