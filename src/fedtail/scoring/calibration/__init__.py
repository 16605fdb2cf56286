"""How risks compare with what happened: O/E, the calibration line and curve, and recalibrating."""
