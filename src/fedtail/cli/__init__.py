"""The command line. It handles arguments and prints; nothing here imports torch until it must."""
