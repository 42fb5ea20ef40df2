"""The object that custom_op returns, and its registrations with torch."""
