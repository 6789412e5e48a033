"""Shows things to people. Nothing here decides anything."""
