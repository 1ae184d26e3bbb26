"""Folders and byte ranges, local or remote. Nothing here knows what a checkpoint is."""
