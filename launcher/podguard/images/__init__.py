"""What an image holds, found out as cheaply as possible and without pulling it."""
