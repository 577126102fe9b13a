"""Reads network interfaces, growing logs and dnstap sockets as traffic arrives."""
