"""Read files, folders and pipes from start to end."""
