"""The command line: the program in main.py, its commands, and what they share."""
