"""Reading files, folders and pipes to their end."""
