"""The `tensorbundle` command: parses arguments, calls the library and prints."""
