"""The forms that parts take under `--secure` and `--epsilon`."""
