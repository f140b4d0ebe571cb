"""Drives sidebranch with the code of RL frameworks. tools/check-trainers installs them and runs this."""
