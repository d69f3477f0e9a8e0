"""What this machine is, and the fix for each part that it lacks."""
